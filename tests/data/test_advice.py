"""The overrides that a message suggests must, pasted into a shell, give the right samples."""

import json
import re
import shlex

import pytest

from framework import UserError
from framework.cli.data import main
from tests.data.chatml import pair, turn
from tests.data.test_formats import CALLS

GOOD = {"q": "Q", "a": "good"}
CHAT = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "good"}]


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


CASES = {
    "unknown columns": {"a.jsonl": lines({"id": 1, "n": 2, "Frage (de)": "Q", "null": "good"})},
    "names that need quotes": {"a.jsonl": lines({"${seed} $(x)": "Q", 'the "2nd", a\\b': "good"})},
    "a label": {"a.jsonl": lines({"label": "good", "text": "Q"})},
    "two answers": {"a.jsonl": lines({"question": "Q", "answer": "good", "solution": "other"})},
    "two prompts": {"a.jsonl": lines({"rejected": "bad", "prompt": "Q", "question": "R", "chosen": "good"})},
    "an unknown prompt": {"a.jsonl": lines({"rejected": "bad", "chosen": "good", "ticket": "Q"})},
    "a rejected answer": {"a.jsonl": lines({"ticket": "Q", "wrong_answer": "bad", "triage": "good"})},
    "a rejected draft": {"a.jsonl": lines({"ticket": "Q", "first_rejected_draft": "bad", "triage": "good"})},
    "a correction": {"a.jsonl": lines({"wrong": "Q", "correct": "good"})},
    "a preferred language": {"a.jsonl": lines({"ticket": "Q", "triage": "good", "preferred_language": "en"})},
    "a context before the answer": {"a.jsonl": lines({"question": "Q", "context": "", "gold": "good"})},
    "texts in turn": {"a.jsonl": lines({"id": 1, "data": ["Q", "good"]})},
    "pairs": {"a.jsonl": lines({"title": "T", "qas": [["Q", "good"]]})},
    "two chats": {"a.jsonl": lines({"messages": CHAT, "conversations": CHAT})},
    "tools": {"a.jsonl": lines({"messages": CHAT}, CALLS["openai"])},
    "images": {"a.jsonl": lines(GOOD, GOOD | {"image": "a.png"})},
    "encoding": {"a.csv": "q,a\nQ,good\nGröße,x\n".encode("cp1252")},
    "a stray file": {"a/faq.csv": "q,a\nQ,good\n", "a/plot.png": ""},
    "a split that datasets misses": {"a/it's.csv": "q,a\nQ,good\n", "a/Test.csv": "q,a\nQ,bad\n"},
    "a test split without answers": {"a/train.jsonl": lines(GOOD), "a/test.jsonl": lines({"q": "Q", "a": None})},
}


@pytest.fixture
def show(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(files, *overrides):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        main(["model=tiny", f"data.path={next(iter(files)).partition('/')[0]}", *overrides])
        return capsys.readouterr()

    return run


def suggestions(message):
    """The alternatives that a message offers, each as a shell would split it."""
    advice = message.partition(". ")[2]
    found = re.findall(r"""(?:data\.[\w.]+=(?:'[^']*'|"[^"]*"|[\w/-]|\.(?=\w))+ ?)+""", advice)
    return [shlex.split(line) for line in found]


@pytest.mark.parametrize("name", CASES)
def test_every_way_out_of_an_error_works(show, name):
    with pytest.raises(UserError) as refusal:
        show(CASES[name])
    assert suggestions(str(refusal.value)), refusal.value
    for overrides in suggestions(str(refusal.value)):
        shown = show(CASES[name], *overrides).out
        assert pair("Q", "good") in shown and "⟦bad" not in shown


@pytest.mark.parametrize(
    ("records", "gone"),
    [
        ([{"text": "a<|im_end|>"}], "<|im_end|>" * 2),
    ],
)
def test_the_advice_of_a_note_works(show, records, gone):
    files = {"a.jsonl": lines(*records)}
    out, err = show(files)
    (overrides,) = suggestions(err)
    assert gone in out and gone not in show(files, *overrides).out


@pytest.mark.parametrize(("key", "part"), [("path", "train"), ("val_path", "val")])
def test_a_file_among_others_is_given_an_entry(show, key, part):
    files = {"a.jsonl": lines({"q": "R", "a": "A"}), "b.jsonl": lines({"the ticket": "Q", "triage": "good"})}
    with pytest.raises(UserError) as refusal:
        show(files, f"data.{key}=[a.jsonl,b.jsonl]")
    entry = str(refusal.value).rpartition(": ")[2].replace("PATH", "b.jsonl")
    assert pair("Q", "good") in show(files, f"data.{key}=[a.jsonl,{entry}]", "--part", part).out


def test_advice_on_columns_keeps_the_context(show):
    files = {"a.jsonl": lines({"system": "S", "question": "Q", "context": "C", "answer": "A", "solution": "A"})}
    with pytest.raises(UserError) as refusal:
        show(files)
    (overrides,) = suggestions(str(refusal.value))
    assert turn("system", "S") + pair("Q\n\nC", "A") in show(files, *overrides).out


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("reward", [0, 1]),
        ("Über-Rating", ["it's so-so", "all"]),
        ("flagged", [None, True]),
        ("score", [0.5, "${seed}"]),
    ],
)
def test_each_line_that_settles_a_verdict_keeps_what_it_says(show, column, values):
    files = {"a.jsonl": lines(*({"q": "Q", "a": f"A{n}", "meta": {column: each}} for n, each in enumerate(values)))}
    with pytest.raises(UserError) as refusal:
        show(files)
    ways = [shlex.split(line.partition("  keeps")[0]) for line in str(refusal.value).splitlines()[1:]]
    assert sorted(re.findall("⟦(A.)", show(files, *way).out) for way in ways) == [["A0"], ["A0", "A1"], ["A1"]]


def test_each_way_past_the_models_limit_works(show):
    files = {"a.jsonl": lines(GOOD, {"q": "Q", "a": "long" * 2500})}
    with pytest.raises(UserError, match=r"8192 tokens.* a.jsonl, line 2") as refusal:
        show(files)
    dropped, cut = (show(files, *way).out for way in suggestions(str(refusal.value)))
    assert "Sample 2" not in dropped and "Sample 2: 8,192 tokens" in cut
