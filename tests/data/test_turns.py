"""Every turn is learned after the prompt that `transformers` gives it at inference, and as its model generates it."""

import datetime
import itertools
import random
import re

import pytest

from framework import UserError
from framework.data.formats.examples import to_example
from framework.data.rendering.renderer import SHORT_CHAT_MESSAGES, Renderer
from framework.data.rendering.text_format import TextFormat
from framework.model.hf.tokenizer import byte_tokenizer
from tests.data import published_templates as published

PARAMETERS = {"type": "object", "properties": {"what": {"type": "string", "description": "w"}}, "required": ["what"]}
TOOLS = [{"type": "function", "function": {"name": "find", "description": "d", "parameters": PARAMETERS}}]
NO_ORACLE_FOR_CALLS = "deepseek_r1", "deepseekv3", "diffusion_gemma", "mistral_v2"
"""These want a call in another spelling, take no result, or have a twin that marks its header."""
DEEPSEEK_STOP = "<\uff5cend▁of▁sentence\uff5c>"
WORDS = ["yes", "yes", "assistant", "é", "{{ 7 * 7 }}", "<", '"', "a\nb"]


def call(number, **arguments):
    return {"id": f"call{number:05}", "type": "function", "function": {"name": "find", "arguments": arguments}}


def random_record(generator, has_tools, exchanges):
    def text():
        return " ".join(generator.choices(WORDS, k=generator.randint(1, 3)))

    def answer(content, **more):
        flag = {"weight": 0} if generator.random() < 0.15 and len(messages) > 2 else {}
        return {"role": "assistant", "content": content, **flag, **more}

    messages = []
    for _ in range(exchanges):
        messages.append({"role": "user", "content": f"{text()}¶"})
        for number in range(generator.randint(0, 2) if has_tools else 0):
            messages.append(answer("", tool_calls=[asked := call(number, what=text())]))
            messages.append({"role": "tool", "content": "result¶", "name": "find", "tool_call_id": asked["id"]})
        messages.append(answer(text()))
    return {"messages": messages, "tools": TOOLS if has_tools else None}


def learned(renderer, tokenizer, record):
    """Each stretch of supervised tokens, with all the text before it."""
    found = []
    for sample in renderer.encode([renderer.render(to_example(record))]):
        tokens, mask = sample.tokens, sample.mask
        for supervised, run in itertools.groupby(range(len(tokens)), key=mask.__getitem__):
            if supervised and (positions := list(run)):
                found.append((tokenizer.decode(tokens[: positions[0]]), tokenizer.decode(tokens[positions])))
    return found


def text_format(tokenizer, arguments=None):
    stops = published.stops_of(tokenizer) if tokenizer.name_or_path else ()
    return TextFormat(tokenizer.chat_template, arguments or {}, datetime.date.today(), stop_tokens=stops)


def after_reasoning(text):
    """TRL's twins leave out or repeat a reasoning block that the prompt has opened. OLMo 3 has two stops.

    Phi-3 writes an EOS after its stop, at the end of a conversation only.
    """
    return (
        re.sub(r"(?<=<\|end\|>)\s*<\|eos\|>", "", text)
        .rpartition("</think>")[2]
        .strip()
        .replace("<|eos|>", "<|im_end|>")
    )


@pytest.mark.parametrize("name", published.NAMES)
def test_a_published_template_learns_what_trl_marks_after_the_prompt_of_transformers(name):
    tokenizer, generator = published.tokenizer_of(name), random.Random(name)
    renderer = Renderer(tokenizer, text_format(tokenizer))
    takes_tools = "tool_calls" in tokenizer.chat_template and not name.startswith(NO_ORACLE_FOR_CALLS)
    for has_tools, exchanges in (False, 1), (False, 3), (takes_tools, 1), (takes_tools, 2), (takes_tools, 14):
        record = random_record(generator, has_tools, exchanges)
        messages, tools = record["messages"], record["tools"]
        turns = [n for n, message in enumerate(messages) if message["role"] == "assistant" and "weight" not in message]
        for n, (prompt, target) in zip(turns, learned(renderer, tokenizer, record), strict=True):
            assert prompt == published.prompt(tokenizer, messages[:n], tools)
            assert messages[n]["content"] in target and "¶" not in target
            assert tokenizer.encode(target)[-1] in tokenizer.get_added_vocab().values()
            if published.has_twin(name):
                marked = after_reasoning(published.marked_by_trl(tokenizer, messages[: n + 1], tools))
                assert marked.endswith(after_reasoning(target)) and after_reasoning(prompt + target).endswith(marked)


def test_a_turn_is_learned_through_the_models_stop_and_no_further(load):
    tokenizer = published.tokenizer_of("inkling")
    load([chat("Q", "A")], tokenizer=tokenizer, stops=(stops := published.stops_of(tokenizer)))
    assert tuple(load.dataset.stop_tokens) == stops
    load(tokenizer=tokenizer)
    assert tuple(load.dataset.stop_tokens) != stops


def chat(*contents, **last):
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)]
    return {"messages": [*messages[:-1], messages[-1] | last]}


def targets(name, record, **template_args):
    tokenizer = published.tokenizer_of(name)
    return [
        target for _, target in learned(Renderer(tokenizer, text_format(tokenizer, template_args)), tokenizer, record)
    ]


@pytest.mark.parametrize(
    ("name", "answer", "target"),
    [
        ("deepseek_r1_distill", "<think>\nAdd.\n</think>\n7", "Add.\n</think>\n7" + DEEPSEEK_STOP),
        ("deepseek_r1_distill", "<think>7</think>7", "7</think>7" + DEEPSEEK_STOP),
        ("deepseek_r1_distill", "Add.</think> 7", "Add.</think> 7" + DEEPSEEK_STOP),
        ("qwen3", "<think>Add.</think>7", "<think>\nAdd.\n</think>\n\n7<|im_end|>"),
        ("gemma3", "<think>Add.</think>7", "<think>Add.</think>7<end_of_turn>"),
    ],
)
def test_reasoning_that_is_typed_into_the_answer_is_learned_once(name, answer, target):
    assert targets(name, chat("3+4?", answer)) == [target]


def test_a_prompt_that_closes_the_reasoning_leaves_only_the_answer(load):
    record, tokenizer = chat("3+4?", "7", reasoning_content="Add."), published.tokenizer_of("qwen3")
    (shown,) = load([record], tokenizer=tokenizer, template_args={"enable_thinking": False})
    assert shown.endswith("assistant\n<think>\n\n</think>\n\n⟦7<|im_end|>⟧")
    assert load.dataset.summary()["notes"] == {"reasoning left out by the template": 1}


@pytest.mark.parametrize(
    ("name", "samples"), [("llama3_1", 1), ("gemma3", 1), ("mistral", 1), ("glm4moe", 1), ("qwen3", 3), ("gptoss", 3)]
)
def test_turns_share_a_sample_unless_the_template_rewrites_them(load, name, samples):
    assert len(load([chat(*"QAQAQA")], tokenizer=published.tokenizer_of(name))) == samples


def test_every_stop_that_is_learned_is_recorded(load):
    tokenizer = published.tokenizer_of("glm4moe")
    load([chat("Q", "A"), chat("Q", "", tool_calls=[call(1)])], tokenizer=tokenizer)
    assert tokenizer.convert_ids_to_tokens(load.dataset.stop_tokens) == ["<|user|>", "<|observation|>"]


@pytest.mark.parametrize(
    ("name", "note"),
    [
        ("llama3_1", "text beside a tool call left out by the template"),
        ("gptoss", "parallel tool calls left out by the template"),
        ("deepseekv3_v2", "the list of tools left out by the template"),
    ],
)
def test_a_part_that_the_template_leaves_out_is_named(load, name, note):
    calls = [call(1)] if name == "llama3_1" else [call(1), call(2)]
    record = chat("Q", "Checking." * (name == "llama3_1"), tool_calls=calls) | {"tools": TOOLS}
    load([record], tokenizer=published.tokenizer_of(name))
    assert load.dataset.summary()["notes"] == {note: 1}


def test_what_transformers_refuses_is_refused_with_the_templates_reason(load):
    with pytest.raises(UserError, match=r"line 1 .*This model only supports single tool-calls"):
        load([chat("Q", "", tool_calls=[call(1), call(2)])], tokenizer=published.tokenizer_of("llama3_1"))


TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}:BODY<|im_end|>{% endfor %}"
PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
TEXT_TURNS = TURNS.replace("BODY", "{{ m.content }}")


def with_template(template):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


@pytest.mark.parametrize("written", ["'' + c.function.arguments", "c.function.arguments"])
def test_arguments_stay_text_for_a_template_that_wants_them_so(load, written):
    body = "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}{{ " + written + " }}{% endfor %}"
    record = chat("Q", None, tool_calls=[{"function": {"name": "find", "arguments": '{"what":true}'}}])
    (shown,) = load([record], tokenizer=with_template(TURNS.replace("BODY", body) + PROMPT))
    assert shown.endswith('assistant:⟦find{"what":true}<|im_end|>⟧')


@pytest.mark.parametrize(
    ("template", "end"),
    [
        ("{% for tool in tools %}{{ tool.function.name }}{% endfor %}" + TEXT_TURNS + PROMPT, ""),
        (TEXT_TURNS + "{{ tools[0].type[:0] }}<|im_start|>assistant:", "<|im_start|>assistant:"),
        (TEXT_TURNS + PROMPT + "{{ '' if add_generation_prompt else '\n' + eos_token }}", "\n<|im_end|>"),
    ],
    ids=["needs tools", "always prompts", "ends with EOS"],
)
def test_what_stands_around_the_turns_is_not_learned(load, template, end):
    tools = "{{ tools | length }}"
    (shown,) = load([chat(*"QAQB") | {"tools": TOOLS}], tokenizer=with_template(tools + template))
    assert shown.endswith(
        "assistant:⟦A<|im_end|>⟧<|im_start|>user:Q<|im_end|><|im_start|>assistant:⟦B<|im_end|>⟧" + end
    )


def test_a_greeting_is_learned_if_the_template_has_a_prompt_for_it(load):
    greeting = {"role": "assistant", "content": "Hi"}
    (shown,) = load(
        [{"messages": [greeting, *chat("Q", "A")["messages"]]}], tokenizer=with_template(TEXT_TURNS + PROMPT)
    )
    assert shown.startswith("<|im_start|>assistant:⟦Hi<|im_end|>⟧<|im_start|>user")

    strict = "{% if 'user' not in messages | map(attribute='role') %}{{ raise_exception('no question') }}{% endif %}"
    (shown,) = load(tokenizer=with_template(strict + TEXT_TURNS + PROMPT))
    assert shown.count("⟦") == 1 and shown.endswith("⟦A<|im_end|>⟧")
    assert list(load.dataset.summary()["notes"]) == [
        "a turn that the template has no prompt for, and that is not learned"
    ]


def test_a_long_chat_hands_the_template_a_linear_number_of_messages(monkeypatch):
    tokenizer, handed = byte_tokenizer(), []
    apply = tokenizer.apply_chat_template
    monkeypatch.setattr(tokenizer, "apply_chat_template", lambda m, **more: handed.append(len(m)) or apply(m, **more))

    def work(messages, **options):
        renderer = Renderer(tokenizer, text_format(tokenizer), **options)
        handed.clear()
        renderer.render(to_example(chat(*map(str, range(messages)))))
        return sum(handed)

    assert work(800) < 2.1 * work(400)
    assert work(800, max_length=200) <= 800 + work(SHORT_CHAT_MESSAGES)


@pytest.mark.parametrize("name", ["llama3_1", "qwen3"])
def test_stopping_at_max_length_loses_no_token_before_it(load, name):
    record, tokenizer = chat(*(f"text {n}" for n in range(60))), published.tokenizer_of(name)
    load([record], tokenizer=tokenizer)
    whole = [(each.tokens[:150].tolist(), each.mask[:150].tolist()) for each in load.dataset.splits["train"]]
    load(tokenizer=tokenizer, max_length=150)
    cut = [(each.tokens.tolist(), each.mask.tolist()) for each in load.dataset.splits["train"]]
    assert cut == [(tokens, mask) for tokens, mask in whole if any(mask)]
    assert load.dataset.summary()["truncated"] == 1


@pytest.mark.parametrize(("name", "is_named"), [("gptoss", True), ("qwen3", False), ("gemma3", False)])
def test_a_typed_think_block_is_named_if_the_model_reasons_in_another_form(load, name, is_named):
    load([{"q": "Q", "a": "<think>T</think>A"}], tokenizer=published.tokenizer_of(name))
    assert any("Move it to reasoning_content" in line for line in load.dataset.warnings()) == is_named
