"""Every turn is learned after the prompt that `transformers` gives it at inference, and as its model generates it."""

import datetime
import itertools
import random

import pytest

from framework import UserError
from framework.data import masks
from framework.data.examples import to_example
from framework.data.masks import Renderer
from framework.data.text_format import TextFormat
from framework.model.hf.tokenizer import byte_tokenizer
from tests.data.families import FAMILIES

TOOLS = [{"type": "function", "function": {"name": "find", "parameters": {"type": "object"}}}]
WORDS = ["yes", "yes", "assistant", "[/INST]", "é", "{{ 7 * 7 }}", "<", '"', "a\nb"]


def call(number, **arguments):
    return {"id": f"call{number:05}", "type": "function", "function": {"name": "find", "arguments": arguments}}


def random_record(generator, most_calls, exchanges):
    def text():
        return " ".join(generator.choices(WORDS, k=generator.randint(1, 3)))

    def answer(content, **more):
        thought = {"reasoning_content": text()} if generator.random() < reasons else {}
        flag = {"weight": 0} if generator.random() < 0.15 and len(messages) > 2 else {}
        return {"role": "assistant", "content": content, **thought, **flag, **more}

    reasons, has_tools = generator.choice([0, 0.6]), most_calls and generator.random() < 0.6
    messages = [{"role": "system", "content": text()}] * generator.randint(0, 1)
    for _ in range(exchanges):
        messages.append({"role": "user", "content": text()})
        for _ in range(generator.randint(0, 2) if has_tools else 0):
            calls = [call(number, what=text()) for number in range(generator.randint(1, most_calls))]
            messages.append(answer(generator.choice(["", text()]), tool_calls=calls))
            messages += [{"role": "tool", "content": text(), "tool_call_id": each["id"]} for each in calls]
        messages.append(answer(text()))
    first_answer = next(n for n, message in enumerate(messages) if message["role"] == "assistant")
    end = generator.choice([len(messages), generator.randint(first_answer + 1, len(messages))])
    return {"messages": messages[:end], "tools": TOOLS if has_tools else None}


def learned(renderer, tokenizer, record):
    """Each stretch of supervised tokens, with all the text before it."""
    found = []
    for tokens, mask in renderer.encode([renderer.render(to_example(record))]):
        for supervised, run in itertools.groupby(range(len(tokens)), key=mask.__getitem__):
            if supervised and (positions := list(run)):
                found.append((tokenizer.decode(tokens[: positions[0]]), tokenizer.decode(tokens[positions])))
    return found


def text_format(tokenizer, arguments=None):
    return TextFormat(tokenizer.chat_template, arguments or {}, datetime.date.today())


@pytest.mark.parametrize("name", FAMILIES)
def test_random_conversations_are_learned_as_they_are_generated(name):
    family, generator = FAMILIES[name], random.Random(name)
    tokenizer = family.tokenizer()
    renderer = Renderer(tokenizer, text_format(tokenizer))
    for exchanges in [1, 2, 3] * 12 + [16, 16]:
        record = random_record(generator, family.most_calls, exchanges)
        messages, options = record["messages"], {"tools": record["tools"], "tokenize": False}
        expected = [
            (tokenizer.apply_chat_template(messages[:n], add_generation_prompt=True, **options), family.target(message))
            for n, message in enumerate(messages)
            if message["role"] == "assistant" and "weight" not in message
        ]
        assert learned(renderer, tokenizer, record) == expected


def chat(*contents, **last):
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)]
    return {"messages": [*messages[:-1], messages[-1] | last]}


def targets(name, record, **template_args):
    tokenizer = FAMILIES[name].tokenizer()
    return [
        target for _, target in learned(Renderer(tokenizer, text_format(tokenizer, template_args)), tokenizer, record)
    ]


@pytest.mark.parametrize(
    ("name", "answer", "target"),
    [
        ("deepseek-r1", "<think>\nAdd.\n</think>\n7", "Add.\n</think>\n7<|eos|>"),
        ("deepseek-r1", "<think>7</think>7", "7</think>7<|eos|>"),
        ("deepseek-r1", "Add.</think> 7", "Add.</think> 7<|eos|>"),
        ("qwen3", "<think>Add.</think>7", "<think>\nAdd.\n</think>\n\n7<|im_end|>"),
        ("gemma", "<think>Add.</think>7", "<think>Add.</think>7<|stop|>"),
    ],
)
def test_reasoning_that_is_typed_into_the_answer_is_learned_once(name, answer, target):
    assert targets(name, chat("3+4?", answer)) == [target]


def test_a_prompt_that_closes_the_reasoning_leaves_only_the_answer(load):
    record, tokenizer = chat("3+4?", "7", reasoning_content="Add."), FAMILIES["qwen3"].tokenizer()
    (shown,) = load([record], tokenizer=tokenizer, template_args={"enable_thinking": False})
    assert shown.endswith("assistant\n<think>\n\n</think>\n\n⟦7<|im_end|>⟧")
    assert load.dataset.summary()["notes"] == {"reasoning left out by the template": 1}


@pytest.mark.parametrize(
    ("name", "samples"), [("llama3", 1), ("gemma", 1), ("mistral", 1), ("glm", 1), ("qwen3", 3), ("gpt-oss", 3)]
)
def test_turns_share_a_sample_unless_the_template_rewrites_them(load, name, samples):
    assert len(load([chat(*"QAQAQA")], tokenizer=FAMILIES[name].tokenizer())) == samples


def test_every_stop_that_is_learned_is_recorded(load):
    tokenizer = FAMILIES["glm"].tokenizer()
    load([chat("Q", "A"), chat("Q", "", tool_calls=[call(1)])], tokenizer=tokenizer)
    assert tokenizer.convert_ids_to_tokens(load.dataset.stop_tokens) == ["<|user|>", "<|observation|>"]


@pytest.mark.parametrize(
    ("name", "note"),
    [
        ("llama3", "text beside a tool call left out by the template"),
        ("gpt-oss", "parallel tool calls left out by the template"),
        ("deepseek-r1", "the list of tools left out by the template"),
    ],
)
def test_a_part_that_the_template_leaves_out_is_named(load, name, note):
    calls = [call(1)] if name == "llama3" else [call(1), call(2)]
    record = chat("Q", "Checking." * (name == "llama3"), tool_calls=calls) | {"tools": TOOLS}
    load([record], tokenizer=FAMILIES[name].tokenizer())
    assert load.dataset.summary()["notes"] == {note: 1}


def test_what_transformers_refuses_is_refused_with_the_templates_reason(load):
    with pytest.raises(UserError, match=r"line 1 has these turns \(one call at a time\)"):
        load([chat("Q", "", tool_calls=[call(1), call(2)])], tokenizer=FAMILIES["llama3"].tokenizer())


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
    assert work(800, max_length=200) <= 800 + work(masks.SHORT_CHAT_MESSAGES)


@pytest.mark.parametrize("name", ["llama3", "qwen3"])
def test_stopping_at_max_length_loses_no_token_before_it(load, name):
    record, tokenizer = chat(*(f"text {n}" for n in range(60))), FAMILIES[name].tokenizer()
    load([record], tokenizer=tokenizer)
    whole = [(tokens[:150].tolist(), mask[:150].tolist()) for tokens, mask in load.dataset.splits["train"]]
    load(tokenizer=tokenizer, max_length=150)
    cut = [(tokens.tolist(), mask.tolist()) for tokens, mask in load.dataset.splits["train"]]
    assert cut == [(tokens, mask) for tokens, mask in whole if any(mask)]
    assert load.dataset.summary()["truncated"] == 1


@pytest.mark.parametrize(("name", "is_named"), [("gpt-oss", True), ("qwen3", False), ("gemma", False)])
def test_a_typed_think_block_is_named_if_the_model_reasons_in_another_form(load, name, is_named):
    load([{"q": "Q", "a": "<think>T</think>A"}], tokenizer=FAMILIES[name].tokenizer())
    assert any("Move it to reasoning_content" in line for line in load.dataset.warnings()) == is_named
