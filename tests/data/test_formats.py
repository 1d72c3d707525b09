import json
import re

import numpy
import pandas
import pytest

from framework import UserError
from tests.data.chatml import learned, pair, turn
from tests.data.published_templates import tokenizer_of


def messages(*turns):
    return [{"role": role, "content": content} for role, content in turns]


TWO_TURNS = turn("system", "S") + pair("Q1", "A1") + pair("Q2", "A2")
FORMATS = {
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
    "messages under any name": ({"log": messages(("user", "Q"), ("assistant", "A")), "id": 1}, pair("Q", "A")),
    "pairs as objects": (
        {"conversation": [{"system": "S", "input": "Q1", "output": "A1"}, {"Human": "Q2", "Assistant": "A2"}]},
        TWO_TURNS,
    ),
    "pairs as lists": ({"system": "S", "dialog": [["Q1", "A1"], ["Q2", "A2"]]}, TWO_TURNS),
    "parallel lists": ({"system": "S", "question": ["Q1", "Q2"], "answer": ["A1", "A2"]}, TWO_TURNS),
    "gemini": (
        {
            "systemInstruction": {"parts": [{"text": "S"}]},
            "contents": [{"role": role, "parts": [{"text": text}]} for role, text in [("user", "Q"), ("model", "A")]],
        },
        turn("system", "S") + pair("Q", "A"),
    ),
    "an object as the answer": (
        {"q": {"size": [1, None]}, "a": {"é": True}},
        pair('{"size": [1, null]}', '{"é": true}'),
    ),
    "a list as the answer": (
        {"q": "Q", "a": [{"type": "city", "role": 1}]},
        pair("Q", '[{"type": "city", "role": 1}]'),
    ),
    "an answer that repeats the prompt": (
        {"prompt": "Q", "response": messages(("system", "S"), ("user", "Q"), ("assistant", "A"))},
        turn("system", "S") + pair("Q", "A"),
    ),
    "messages before a response": (
        {"messages": messages(("user", "Q1"), ("assistant", "A1"), ("user", "Q2")), "response": "A2"},
        turn("user", "Q1") + turn("assistant", "A1") + pair("Q2", "A2"),
    ),
    "messages beside a reference": (
        {"messages": messages(("user", "Q"), ("assistant", "A")), "answer": "other"},
        pair("Q", "A"),
    ),
    "texts in turn": ({"system": "S", "dialog": ["Q1", "A1", "Q2", "A2"]}, TWO_TURNS),
    "an answer with a role": ({"q": "Q", "a": {"from": "EUR", "value": 3}}, pair("Q", '{"from": "EUR", "value": 3}')),
    "messages as columns": ({"conversations": {"from": ["human", "gpt"], "value": ["Q", "A"]}}, pair("Q", "A")),
    "speakers": (
        {
            "system": [{"text": "S"}],
            "dialog": [{"speaker": "Prompter", "text": "Q"}, {"speaker": "Chatbot", "text": "A"}],
        },
        turn("system", "S") + pair("Q", "A"),
    ),
    "typed data as a message": (
        {"messages": messages(("user", "Q"), ("assistant", [{"type": "city", "text": "Oslo"}]))},
        pair("Q", '[{"type": "city", "text": "Oslo"}]'),
    ),
    "text": ({"text": "Once", "id": 1}, "O⟦nce<|im_end|>⟧"),
}


@pytest.mark.parametrize("name", FORMATS)
def test_the_data_format_is_detected_without_settings(load, name):
    record, expected = FORMATS[name]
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
    "anthropic": {
        "tools": [{"name": "f", "input_schema": {"x": 1.5}}],
        "messages": messages(
            ("user", "Q"),
            ("assistant", [{"type": "tool_use", "id": "1", "name": "f", "input": {"x": 2}}]),
            ("user", [{"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "4"}]}]),
            ("assistant", [{"type": "text", "text": "A"}]),
        ),
    },
    "bedrock": {
        "tools": [TOOL],
        "messages": messages(
            ("user", [{"text": "Q"}]),
            ("assistant", [{"toolUse": {"toolUseId": "1", "name": "f", "input": {"x": 2}}}]),
            ("user", [{"toolResult": {"toolUseId": "1", "content": [{"json": 4}]}}]),
            ("assistant", [{"text": "A"}]),
        ),
    },
    "gemini": {
        "tools": [{"functionDeclarations": [TOOL]}],
        "contents": [
            {"role": "user", "parts": ["Q"]},
            {"role": "model", "parts": [{"functionCall": {"name": "f", "args": {"x": 2}}}]},
            {"role": "user", "parts": [{"functionResponse": {"name": "f", "response": 4}}]},
            {"role": "model", "parts": [{"text": "A"}]},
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
        ({"messages": messages(("user", [{"type": "citation"}]))}, "a content part of the type 'citation'"),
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
    with pytest.raises(UserError, match=f"line 2 has {part}, .*data.unrenderable=drop"):
        load(records)
    assert load(records, unrenderable="drop") == [pair("Q", "A")]
    assert load.dataset.summary()["dropped"] == {f"the template cannot render {part}": 1}


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (
            {"id": 1, "ticket": "t", "my triage": "x"},
            """data.columns.prompt=ticket data.columns.response='"my triage"'""",
        ),
        ({"text": "t", "label": "x"}, "data.columns.prompt=text data.columns.response=label"),
        ({"$(reboot)": "t", "x": "x"}, """data.columns.prompt='"$(reboot)"'"""),
        ({"question": "q", "answer": "a", "solution": "s"}, "'answer', 'solution'"),
        ({"messages": [{"role": "narrator", "content": "x"}]}, "'narrator' in message 1"),
        ({"messages": [{"role": "user", "txt": "x"}]}, "has no content in message 1"),
        ({"conversations": [{"from": "human", "txt": "x"}]}, "has no content in message 1"),
        ({"messages": [{"role": "assistant", "content": "x", "weight": 0.5}]}, "weight 0.5 in message 1"),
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
    with pytest.raises(UserError, match=r"data\.columns\.prompt=tiket"):
        load([record], columns={"prompt": "tiket", "response": "answer"})


def test_calls_in_messages_of_their_own_join_the_turn(load):
    calls = [json.dumps({"name": name, "arguments": {}}) for name in "fg"]
    turns = [("user", "Q"), ("assistant", "Wait."), *(("tool_call", call) for call in calls), ("tool", "4")]
    written = "".join(f"\n<tool_call>\n{call}\n</tool_call>" for call in calls)
    assert load([{"messages": messages(*turns)}], template="chatml") == [
        pair("Q", "Wait." + written) + turn("tool", "4")
    ]


@pytest.mark.parametrize(
    "part",
    [
        {"type": "reasoning", "value": "T"},
        {"type": "thinking", "thinking": "T"},
        {"type": "thinking", "thinking": [{"type": "text", "text": "T"}]},
        {"thought": True, "text": "T"},
    ],
)
def test_a_reasoning_part_is_the_turns_reasoning(load, part):
    record = {"messages": messages(("user", "Q"), ("assistant", [part, {"type": "text", "text": "A"}]))}
    assert load([record], tokenizer=tokenizer_of("qwen3")) == [pair("Q", "<think>\nT\n</think>\n\nA")]


def test_an_unknown_key_on_a_message_is_named_and_reaches_the_template(load, tmp_path):
    record = {"messages": [*messages(("user", "Q")), {"role": "assistant", "content": "A", "mood": "glad", "x": None}]}
    (tmp_path / "mine.jinja").write_text("{% for m in messages %}{{ m.content }}{{ m.mood }}<|im_end|>{% endfor %}")
    assert load([record], template=str(tmp_path / "mine.jinja")) == ["Q<|im_end|>⟦Aglad<|im_end|>⟧"]
    assert load.dataset.summary()["notes"] == {"the unknown key 'mood' on a message": 1}


def test_data_system_is_for_the_records_that_have_none(load):
    records = [{"q": "Q", "a": "A", "system": own} for own in ("own", "", None)]
    assert load(records, system="S") == [turn("system", text) + pair("Q", "A") for text in ("own", "S", "S")]
    load([{"text": "Once"}], system="S")
    (warning,) = load.dataset.warnings()
    assert "data.system" in warning


def test_what_pandas_and_parquet_make_of_records_gives_the_same_samples(load, tmp_path):
    def record(name, question, **arguments):
        call = {"function": {"name": name, "arguments": arguments}}
        turns = [*messages(("user", question)), {"role": "assistant", "content": None, "tool_calls": [call]}]
        return {"messages": turns, "tools": [{"name": name, "parameters": dict.fromkeys(arguments, "number")}]}

    records = [record("f", 'it\'s "é"\n\\n 😀\x00 True, array(', x=True), record("g", "Q", y=[1.5, -2.5])]
    expected = load(records, template="chatml")
    pandas.DataFrame(records).to_csv(tmp_path / "lists.csv")
    pandas.DataFrame(records).to_parquet(tmp_path / "table.parquet")
    for name in "lists.csv", "table.parquet":
        assert load(name=name, template="chatml") == expected

    chats = [{"prompt": messages(("system", "S"), ("user", "Q")), "completion": messages(("assistant", "A"))}]
    pandas.DataFrame(chats).to_parquet(tmp_path / "table.parquet")
    pandas.read_parquet(tmp_path / "table.parquet").to_csv(tmp_path / "arrays.csv")  # NumPy prints no commas.
    assert load(name="arrays.csv") == [turn("system", "S") + pair("Q", "A")]


def test_a_cell_is_never_run(load, tmp_path):
    with pytest.raises(UserError, match=r"a.csv, line 2 .*JSON"):
        load(f"id,messages\n1,[open('{tmp_path}/ran'+'.txt').name]", "a.csv")


def test_a_json_array_of_pairs(load):
    assert load(json.dumps([["Q1", "A1"], ["Q2", "A2"]]), "a.json") == [pair("Q1", "A1"), pair("Q2", "A2")]


@pytest.mark.parametrize(
    ("more", "columns"),
    [({"reasoning": "T"}, {}), ({"input_ids": [5, 6]}, {}), ({"tools": [TOOL]}, {"prompt": "q", "response": "a"})],
)
def test_an_unused_column_that_may_matter_is_pointed_out(load, more, columns):
    assert load([{"q": "Q", "a": "A", "topic": "t"} | more], columns=columns) == [pair("Q", "A")]
    (warning,) = load.dataset.warnings()
    assert repr(min(more)) in warning


def test_no_stop_is_learned_between_reasoning_text_and_calls(load):
    call = {"name": "f", "arguments": {}}
    turns = [
        {"role": "assistant", "content": "", "reasoning": "T"},
        {"role": "assistant", "content": "One."},
        {"role": "assistant", "content": "Two.", "tool_calls": [call]},
    ]
    assert load([{"messages": messages(("user", "Q")) + turns}], tokenizer=tokenizer_of("qwen3")) == [
        pair("Q", f"<think>\nT\n</think>\n\nOne.\n\nTwo.\n<tool_call>\n{json.dumps(call)}\n</tool_call>")
    ]


@pytest.mark.parametrize(
    ("answers", "note"),
    [
        ([{"content": "A"}, {"content": "B"}], "two assistant turns in a row"),
        ([{"content": {"x": 1}}], "written as JSON"),
        ([{"content": [{"type": "text", "text": "A", "rank": 2}]}], "the unknown key 'rank'"),
        ([{"tool_calls": [{"name": "f", "arguments": {"x": 1, "y": None}}]}], "a null among a tool call's arguments"),
    ],
)
def test_an_answer_that_may_not_be_meant_so_is_pointed_out(load, answers, note):
    load(
        [{"messages": messages(("user", "Q")) + [{"role": "assistant"} | each for each in answers]}], template="chatml"
    )
    (warning,) = load.dataset.warnings()
    assert note in warning


def test_a_json_array_of_conversations(load):
    assert load(json.dumps([messages(("user", "Q"), ("assistant", "A"))]), "a.json") == [pair("Q", "A")]


def test_a_table_in_the_json_that_pandas_writes_by_default(load):
    assert load(pandas.DataFrame({"q": ["Q1", "Q2"], "a": ["A1", "A2"]}).to_json(), "a.json") == [
        pair("Q1", "A1"),
        pair("Q2", "A2"),
    ]


def test_a_text_beside_wrapped_records_is_a_column_of_each(load):
    assert load([{"passage": "P", "qas": [{"q": "Q", "a": "A"}]}]) == [pair("Q", "A")]
    assert load.dataset.summary()["unused_columns"] == ["passage"]


@pytest.mark.parametrize(
    ("prompt", "response", "answer"),
    [
        ([{"value": "Q", "from": "human"}], [{"id": numpy.int64(1), "role": "assistant", "content": "A"}], "A"),
        ([{"type": "text", "text": "Q"}], [{"text": numpy.str_("A"), "type": "text"}], "A"),
        *(("Q", text, text) for text in ('{"role":"user","id":1}', '{"from":"EUR","value":3.50}', '[{"type":"text"}]')),
    ],
)
def test_a_cell_is_parsed_only_if_it_holds_messages_or_parts(load, prompt, response, answer):
    table = pandas.DataFrame([{"prompt": prompt, "response": response, "images": []}]).to_csv()
    assert load(table, "a.csv") == [pair("Q", answer)]


def test_an_array_that_numpy_shortened_is_named(load):
    with pytest.raises(UserError, match=r"line 2 .*input_ids.*NumPy"):
        load(pandas.DataFrame([{"input_ids": numpy.ones(1200, int), "id": 1}]).to_csv(), "a.csv")


CHAT = messages(("user", "Q"), ("assistant", "A"))
SPELLINGS = {
    "objects": lambda turns: turns,
    "JSON": json.dumps,
    "Python": str,
    "JSON items": lambda turns: list(map(json.dumps, turns)),
    "speakers": lambda turns: [{"Speaker": each["role"], "Text": each["content"]} for each in turns],
    "lists": lambda turns: {key: [each[key] for each in turns] for key in ("role", "content")},
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(
    "record",
    [
        {"messages": CHAT},
        {"log": CHAT},
        {"text": CHAT},
        {"prompt": CHAT[:1], "response": CHAT[1:]},
        {"chosen": CHAT, "rejected": CHAT[:1]},
    ],
    ids=lambda record: next(iter(record)),
)
def test_a_conversation_is_one_in_every_column_and_format(load, tmp_path, record, spelling):
    table = pandas.DataFrame([{column: SPELLINGS[spelling](turns) for column, turns in record.items()}])
    table.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    table.to_csv(tmp_path / "a.csv", index=False)
    table.to_parquet(tmp_path / "a.parquet")
    table.to_excel(tmp_path / "a.xlsx", index=False)
    for name in "a.jsonl", "a.csv", "a.parquet", "a.xlsx":
        assert load(name=name) == [pair("Q", "A")], name
