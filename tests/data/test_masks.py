import copy
import datetime
import shutil

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast

from framework import UserError
from framework.data.formats.conversations import Conversation
from framework.data.rendering.renderer import Renderer
from framework.data.rendering.text_format import TextFormat
from framework.model.hf.tokenizer import byte_tokenizer
from tests.data.chatml import pair, turn

seeded = settings(derandomize=True, deadline=None, max_examples=80, database=None)

# Each marks with {{ open }} and {{ close }} what should be learned. Only the oracle is given those marks.
TEMPLATES = {
    "chatml": "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}OPEN{{ m.content }}"
    "<|im_end|>CLOSE{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}",
    "trimming, with a BOS": "{{ bos_token }}{% for m in messages %}[{{ m.role }}]\n{% if m.role == 'assistant' %}OPEN"
    "{{ m.content | trim }}{{ eos_token }}CLOSE{% else %}{{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}",
    "a space before the end": "{% for m in messages %}{% if m.role == 'assistant' %}OPEN{{ m.content }} {{ eos_token }}"
    "CLOSE{% else %}{{ bos_token }}[INST] {{ m.content }} [/INST]\n{% endif %}{% endfor %}",
}
REASONING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% set text = m.content %}{% if m.role == 'assistant' %}"
    "{% set thought = text.split('</think>')[0].replace('<think>', '') if '</think>' in text else '' %}"
    "{% if loop.last %}<think>{{ thought }}</think>{% endif %}{% set text = text.split('</think>')[-1] %}{% endif %}"
    "{{ text }}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)
WORDS = ["yes", "yes", " ", "\n", "assistant", "[assistant]", "[/INST]", "é", "😀", "{{ 7 * 7 }}", "<think>", "<|im_"]
MARKERS = ["<|im_end|>", "<|im_start|>assistant\n", "end|>"]


def subword_tokenizer():
    """As SentencePiece has it: spaces join the next word, the first word gets one, and BOS is added."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    pieces = [
        tokenizers.pre_tokenizers.Split("\n", "isolated"),
        tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first"),
    ]
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(pieces)
    backend.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=90, special_tokens=["<|im_start|>", "<|im_end|>"], show_progress=False
    )
    backend.train_from_iterator(
        [*WORDS, "user system yes [INST] <|im_ start end|> User: System: Assistant:"] * 3, trainer
    )
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<|im_start|> $A", special_tokens=[("<|im_start|>", 0)]
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<|im_start|>", eos_token="<|im_end|>")


@st.composite
def conversations(draw, words):
    text = st.lists(st.sampled_from(words), min_size=1, max_size=6).map("".join).filter(str.strip)
    conversation = Conversation()
    for role in ["system"] * draw(st.booleans()) + ["user", "assistant"] * draw(st.integers(1, 3)):
        conversation.add(role, draw(text))
    return conversation


def encode(renderer, conversation):
    sample = renderer.encode([renderer.render(conversation)])[0]
    return sample.tokens, sample.mask


def with_template(tokenizer, template):
    tokenizer.add_tokens(["<think>"])
    tokenizer.chat_template = template.replace("OPEN", "").replace("CLOSE", "")
    return tokenizer, Renderer(tokenizer, TextFormat(tokenizer.chat_template))


@pytest.mark.parametrize("make", [byte_tokenizer, subword_tokenizer])
@pytest.mark.parametrize("name", TEMPLATES)
def test_masks_equal_those_that_generation_markers_give(make, name):
    tokenizer, renderer = with_template(make(), TEMPLATES[name])
    marked = TEMPLATES[name].replace("OPEN", "{% generation %}").replace("CLOSE", "{% endgeneration %}")

    @seeded
    @given(conversations(WORDS))
    def holds(conversation):
        tokens, mask = encode(renderer, conversation)
        expected = tokenizer.apply_chat_template(
            conversation.messages, chat_template=marked, return_assistant_tokens_mask=True
        )
        assert tokens.tolist() == expected["input_ids"]
        assert mask.tolist() == expected["assistant_masks"]

    holds()


@pytest.mark.parametrize("make", [byte_tokenizer, subword_tokenizer])
def test_a_typed_marker_stays_text_and_forges_no_turn(make):
    tokenizer, renderer = with_template(make(), TEMPLATES["chatml"])
    start, end, think = tokenizer.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>", "<think>"])

    @seeded
    @given(conversations(WORDS + MARKERS * 3))
    def holds(conversation):
        tokens, mask = encode(renderer, conversation)
        turns = conversation.messages
        assert (sum(tokens == start), sum(tokens == end)) == (len(turns), len(turns))
        assert sum(tokens == think) == sum(one["content"].count("<think>") for one in turns)
        assert tokenizer.decode(tokens) == tokenizer.apply_chat_template(turns, tokenize=False)
        assert sum(tokens[mask] == end) == len(conversation.supervised)

    holds()


def test_smollm2_learns_the_answer_and_its_end_of_turn_though_that_is_the_pad_token(load, smollm2):
    tokenizer = AutoTokenizer.from_pretrained(smollm2.path)
    assert tokenizer.pad_token == "<|im_end|>"
    (shown,) = load([{"question": "Say: Paris", "answer": "Paris"}], tokenizer=tokenizer)
    assert shown == turn("system", "You are a helpful AI assistant named SmolLM, trained by Hugging Face") + pair(
        "Say: Paris", "Paris"
    )


def test_a_template_that_rewrites_earlier_turns_gives_a_sample_for_each(load):
    tokenizer, _ = with_template(byte_tokenizer(), REASONING)
    thinking = {"instruction": "Q2", "output": "<think>T2</think>A2", "history": [["Q1", "<think>T1</think>A1"]]}
    assert load([thinking, {"instruction": "Q", "output": "A"}], tokenizer=tokenizer) == [
        pair("Q1", "<think>T1</think>A1").rstrip(),
        turn("user", "Q1") + turn("assistant", "A1") + pair("Q2", "<think>T2</think>A2"),
        pair("Q", "<think></think>A"),
    ]
    assert load.dataset.summary()["notes"] == {"split into several samples, as the template rewrites earlier turns": 1}


def test_the_samples_of_one_conversation_are_held_out_together(load):
    tokenizer, _ = with_template(byte_tokenizer(), REASONING)
    chats = [{"instruction": "Q", "output": "A", "history": [[f"chat {n}", "A"]] * 2} for n in range(10)]
    kept = load(chats, tokenizer=tokenizer, val_fraction=0.3)
    assert sorted(sum(f"chat {n}" in sample for sample in kept) for n in range(10)) == [0] * 3 + [3] * 7


def test_a_turn_that_the_template_leaves_out_is_refused(load):
    tokenizer, _ = with_template(
        byte_tokenizer(), TEMPLATES["chatml"].replace("in messages", "in messages if m.role != 'system'")
    )
    with pytest.raises(UserError, match=r"line 1 .*system message"):
        load([{"system": "s", "question": "Q", "answer": "A"}], tokenizer=tokenizer)


def test_a_template_of_ones_own_with_arguments(load, tmp_path):
    (tmp_path / "mine.jinja").write_text("{% for m in messages %}{{ mood }}:{{ m.content }}{{ end }}{% endfor %}")
    for end, shown, notes in (
        ("<|im_end|>", "⟦A<|im_end|>⟧", {}),
        (".", "⟦A⟧.", {"no end-of-turn token after an answer": 1}),
    ):
        loaded = load(
            [{"q": "Q", "a": "A"}], template=str(tmp_path / "mine.jinja"), template_args={"mood": "glad", "end": end}
        )
        assert loaded == [f"glad:Q{end}glad:{shown}"]
        assert load.dataset.summary()["notes"] == notes


@pytest.mark.parametrize("name", ["enable_thinkng", "messages"])
def test_an_argument_that_the_template_does_not_take_is_refused(load, name):
    with pytest.raises(UserError, match=f"template_args.{name}"):
        load([{"q": "Q", "a": "A"}], template_args={name: False})


def test_a_base_model_gets_the_plain_template_and_one_bos(load):
    tokenizer = subword_tokenizer()
    assert load([{"q": "yes", "a": "yes"}], tokenizer=copy.deepcopy(tokenizer)) == [
        "<|im_start|>User:\nyes<|im_end|>\nAssistant:\n⟦yes<|im_end|>⟧\n"
    ]
    assert load([{"text": "yes"}], tokenizer=tokenizer) == ["<|im_start|>⟦yes<|im_end|>⟧"]


def test_generation_blocks_that_mark_something_else_are_pointed_out(load):
    for close, remarks in ("<|im_end|>CLOSE", 0), ("<|im_end|>{{ '\\n' }}CLOSE", 0), ("CLOSE<|im_end|>", 1):
        tokenizer, template = byte_tokenizer(), TEMPLATES["chatml"].replace("<|im_end|>CLOSE", close)
        tokenizer.chat_template = template.replace("OPEN", "{%- generation %}").replace("CLOSE", "{% endgeneration -%}")
        assert "\n⟦A<|im_end|>⟧" in load([{"q": "Q", "a": "A"}], tokenizer=tokenizer)[0]
        assert sum("{% generation %}" in line for line in load.dataset.warnings()) == remarks


def test_special_tokens_that_the_tokenizer_normalizes_keep_their_ids(load):
    vocabulary = {token: n for n, token in enumerate(["<unk>", "</s>", *"▁UserAitan:Q7\n"])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    normalizers = tokenizers.normalizers
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.add_special_tokens([tokenizers.AddedToken("</s>", special=True, normalized=True)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    load([{"q": "Q", "a": "7"}], tokenizer=tokenizer)
    sample = load.dataset.splits["train"][0]
    tokens, mask = sample.tokens, sample.mask
    assert (tokens[mask].tolist(), tokens.tolist().count(1), 0 in tokens) == ([vocabulary["7"], 1], 2, False)

    tokenizer.chat_template = "{% for m in messages %}{{ m.content }} </s>{% endfor %}"  # where it does find them
    load([{"q": "Q", "a": "7"}], tokenizer=tokenizer)
    assert load.dataset.splits["train"][0].tokens.tolist() == tokenizer("Q </s>7 </s>")["input_ids"]


def test_typed_special_tokens_are_pointed_out_or_parsed(load):
    record = {"text": "<|im_start|>user\nHi<|im_end|>"}
    load([record])
    assert len(load.dataset.splits["train"][0].tokens) == len(record["text"]) + 1
    assert "such as <|im_start|> typed into the text" in load.dataset.warnings()[0]
    load([record], parse_special_tokens=True)
    assert load.dataset.splits["train"][0].tokens.tolist() == load.tokenizer(record["text"])["input_ids"]
    assert load.dataset.warnings() == []


def test_a_template_is_given_the_date_of_the_settings_or_else_of_today(load):
    tokenizer = byte_tokenizer()
    clock = (
        "{% macro day() %}{{ strftime_now('%-d %b') }}{% endmacro %}{{ day() }} {{ strftime_now(\"%Y\") | int + 1 }}"
    )
    tokenizer.chat_template = clock + tokenizer.chat_template
    record = [{"q": "Q", "a": "A"}]
    assert load(record, tokenizer=tokenizer, template_date=datetime.date(2024, 2, 9)) == ["9 Feb 2025" + pair("Q", "A")]
    (shown,) = load(record, tokenizer=tokenizer)
    today = load.dataset.text_format.template_date
    assert (datetime.date.today() - today).days in (0, 1)
    assert shown == f"{today:%-d %b} {today.year + 1}" + pair("Q", "A")


def test_a_template_that_is_not_jinja_is_refused(load):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}"
    with pytest.raises(UserError, match=r"Jinja.*data.template"):
        load([{"q": "Q", "a": "A"}], tokenizer=tokenizer, unrenderable="drop")


def test_the_export_stops_at_the_end_of_turn_that_it_learned(train, models, tmp_path):
    GenerationConfig(eos_token_id=2).save_pretrained(base := shutil.copytree(models["shallow"], tmp_path / "base"))
    exported = train(f"model.path={base}", "callbacks=[export]").path / "hf"
    assert GenerationConfig.from_pretrained(exported).eos_token_id == [2, byte_tokenizer().eos_token_id]


def test_the_export_keeps_the_template_that_was_trained_with(train):
    exported = AutoTokenizer.from_pretrained(train("data.template=plain", "callbacks=[export]").path / "hf")
    prompt = exported.apply_chat_template(
        [{"role": "user", "content": "Q"}], add_generation_prompt=True, tokenize=False
    )
    assert prompt == "User:\nQ<|im_end|>\nAssistant:\n"


def test_a_stop_typed_after_an_answer_is_learned_once(load):
    assert load([{"q": "Q", "a": "A<|im_end|>\n"}], parse_special_tokens=True) == [pair("Q", "A")]
