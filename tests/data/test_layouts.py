import json
import re

import pytest

from framework import UserError
from tests.data.chatml import learned, pair, turn


def messages(*turns):
    return [{"role": role, "content": content} for role, content in turns]


TWO_TURNS = turn("system", "S") + pair("Q1", "A1") + pair("Q2", "A2")
LAYOUTS = {
    "openai": (
        {
            "messages": messages(
                ("system", "S"), ("user", "Q1"), ("assistant", "A1"), ("user", "Q2"), ("assistant", "A2")
            )
        },
        TWO_TURNS,
    ),
    "sharegpt": (
        {
            "system": "S",
            "conversations": [
                {"from": who, "value": text}
                for who, text in [("human", "Q1"), ("gpt", "A1"), ("human", "Q2"), ("gpt", "A2")]
            ],
        },
        TWO_TURNS,
    ),
    "alpaca with history": (
        {"system": "S", "history": [["Q1", "A1"]], "instruction": "Q2", "input": "", "output": "A2"},
        TWO_TURNS,
    ),
    "alpaca with input": ({"instruction": "Q", "input": "I", "output": "A", "text": "ignored"}, pair("Q\n\nI", "A")),
    "dolly": ({"instruction": "Q", "context": "I", "response": "A", "category": "c"}, pair("Q\n\nI", "A")),
    "completion": ({"prompt": "Q", "completion": "A"}, pair("Q", "A")),
    "input and output": ({"Input": "Q", "OUTPUT": 42}, pair("Q", "42")),
    "q and a": ({"Q": "Q", "A": True, "label": 0}, pair("Q", "true")),
    "messages as prompt and completion": (
        {
            "prompt": messages(("user", "Q1"), ("assistant", "A1"), ("user", "Q2")),
            "completion": messages(("assistant", "A2")),
        },
        turn("user", "Q1") + turn("assistant", "A1") + pair("Q2", "A2"),
    ),
    "text parts": (
        {"messages": messages(("user", [{"type": "text", "text": t} for t in "QR"]), ("assistant", "A"))},
        pair("QR", "A"),
    ),
    "weight 0": (
        {
            "messages": [
                *messages(("user", "Q")),
                {"role": "assistant", "content": "bad", "weight": 0},
                *messages(("assistant", "A")),
            ]
        },
        turn("user", "Q") + turn("assistant", "bad") + learned("A"),
    ),
    "messages as a string": ({"messages": json.dumps(messages(("user", "Q"), ("assistant", "A")))}, pair("Q", "A")),
    "text": ({"text": "Once", "id": 1}, "O⟦nce<|im_end|>⟧"),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_layout_is_detected_without_settings(load, name):
    record, expected = LAYOUTS[name]
    assert load([record]) == [expected]


def test_an_empty_user_turn_is_reported(load):
    assert load([{"messages": messages(("user", None), ("assistant", "A"))}]) == [pair("", "A")]
    assert load.dataset.summary()["notes"] == {"an empty user turn": 1}


def test_each_self_instruct_instance_is_a_record(load):
    task = {"instruction": "Q", "instances": [{"input": "", "output": "A"}, {"input": "I", "output": "B"}]}
    assert load([task]) == [pair("Q", "A"), pair("Q\n\nI", "B")]


TOOL = {"name": "f", "parameters": {"x": 1.5}}
CALLS = {
    "openai": {
        "tools": [{"type": "function", "function": TOOL}],
        "messages": [
            {"role": "user", "content": "Q"},
            {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": '{"x": 2}'}}]},
            {"role": "tool", "tool_call_id": "1", "content": "4"},
            {"role": "assistant", "content": "A"},
        ],
    },
    "sharegpt": {
        "tools": json.dumps([TOOL]),
        "conversations": [
            {"from": "human", "value": "Q"},
            {"from": "function_call", "value": '{"name": "f", "arguments": {"x": 2}}'},
            {"from": "observation", "value": "4"},
            {"from": "gpt", "value": "A"},
        ],
    },
}


@pytest.mark.parametrize("name", CALLS)
def test_tool_calls_are_learned_and_their_results_are_not(load, name):
    assert load([CALLS[name]], template="chatml") == [
        turn("system", '<tools>\n{"type": "function", "function": {"name": "f", "parameters": {"x": 1.5}}}\n</tools>')
        + pair("Q", '<tool_call>\n{"name": "f", "arguments": {"x": 2}}\n</tool_call>')
        + turn("tool", "4")
        + learned("A")
    ]


@pytest.mark.parametrize(
    ("record", "part"),
    [
        (CALLS["openai"], "tools"),
        ({"messages": [{"role": "user", "content": "Q", "images": ["a.png"]}]}, "images, audio or video"),
        ({"messages": CALLS["openai"]["messages"]}, "tool calls"),
        (
            {"messages": messages(("user", [{"type": "image_url", "image_url": {}}]), ("assistant", "A"))},
            "images, audio or video",
        ),
        (
            {"messages": messages(("user", "<image>"), ("assistant", "A")), "images": ["a.png"]},
            "images, audio or video",
        ),
    ],
)
def test_what_the_template_cannot_render_is_refused_or_counted(load, record, part):
    records = [{"messages": messages(("user", "Q"), ("assistant", "A"))}, record]
    with pytest.raises(UserError, match=f"line 2 has {part}, which the chat template cannot render"):
        load(records)
    assert load(records, unrenderable="drop") == [pair("Q", "A")]
    assert load.dataset.summary()["dropped"] == {f"the template cannot render {part}": 1}


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (
            {"id": 1, "ticket": "t", "my triage": "x"},
            """data.columns.prompt=ticket data.columns.response="'my triage'\"""",
        ),
        ({"text": "t", "label": "x"}, "data.columns.prompt=text data.columns.response=label"),
        ({"$(reboot)": "t", "x": "x"}, "data.columns.prompt=NAME"),
        ({"question": "q", "answer": "a", "solution": "s"}, "several columns that could be the response"),
        ({"messages": [{"role": "narrator", "content": "x"}]}, "has the role 'narrator' in message 1"),
        ({"messages": [{"role": "user", "txt": "x"}]}, "has no content in message 1"),
        ({"conversations": [{"from": "human", "txt": "x"}]}, "has no content in message 1"),
        ({"messages": [{"role": "assistant", "content": "x", "weight": 0.5}]}, "It must be 0 or 1"),
    ],
)
def test_an_ambiguous_record_is_refused_with_advice(load, record, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load([record])


def test_data_columns_selects_the_columns(load):
    record = {"ticket": "Q", "My Triage": "A", "rules": "S", "answer": "other"}
    assert load([record], columns={"prompt": "ticket", "response": "my triage", "system": "rules"}) == [
        turn("system", "S") + pair("Q", "A")
    ]
    assert load.dataset.summary()["unused_columns"] == ["answer"]
    assert load([record], columns={"response": "answer"}) == ["o⟦ther<|im_end|>⟧"]
    with pytest.raises(UserError, match=r"has no column for data\.columns\.prompt=tiket"):
        load([record], columns={"prompt": "tiket", "response": "answer"})
