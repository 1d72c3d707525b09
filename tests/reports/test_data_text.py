"""No text of the data reaches report.html or W&B unless a run asks for it."""

import base64
import json
import re

import pytest

from framework.reports.comparison import Comparison
from framework.reports.page import render_page
from framework.runs.data_text import MARK, config_without_text
from tests.helpers import Command, read_wandb


def holding(word, folder):
    """The files that get shared and have the word, also inside a page's pictures."""
    found = []
    for file in (*folder.rglob("report.html"), *folder.glob("**/wandb/**/*")):
        content = file.read_bytes() if file.is_file() else b""
        content += b"".join(map(base64.b64decode, re.findall(rb'svg\+xml;base64,([^"]*)', content)))
        found += [file.name] * (word.encode() in content)
    return found


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """Two jobs that differ in their system prompt, and two that fail with a message that quotes a record."""
    folder = tmp_path_factory.mktemp("data_text")
    (folder / "good.jsonl").write_text(json.dumps({"question": "zebra", "answer": "zebra"}))
    (folder / "bad.jsonl").write_text(json.dumps({"messages": [{"role": "zebra", "content": "a"}]}))
    command = Command(
        *("train", "-m", "model=tiny", "trainer.steps=1", "trainer.peak_tflops=1", "hydra.sweep.dir=sweep"),
        *("callbacks=[wandb,samples,report]", "callbacks.samples.max_tokens=1", "data.path=good.jsonl,bad.jsonl"),
        "data.system='You are a zebra.','Be a zebra, please'",
        cwd=folder,
    ).wait()
    assert "has the role 'zebra'" in command.out
    return folder / "sweep"


def test_a_sweep_shares_no_sample_system_prompt_or_error_message(sweep):
    assert holding("zebra", sweep) == []
    assert {"report.html"} < set(holding("good.jsonl", sweep))
    assert "Run 2 failed" in (sweep / "report.html").read_text()
    first, second = (read_wandb(sweep / job) for job in "01")
    assert first["run"].display_name != second["run"].display_name
    assert first["config"]["data.system"] != second["config"]["data.system"]


def test_a_baseline_may_be_a_text_that_is_withheld(sweep):
    page = render_page(Comparison.of([sweep], "data.system=You are a zebra.")).decode()
    assert ("zebra" in page, MARK in page) == (False, False)


def test_the_texts_of_entries_and_of_the_template_are_withheld_too():
    entry = {"path": "a", "system": "zebra", "columns": {"system": "kept"}}
    data = {"path": [entry], "val_path": {"x": [entry]}, "template_args": {"who": ["zebra"], "think": False}}
    shared = json.dumps(config_without_text({"data": data | {"pseudonyms": {"names": ["zebra"]}}}))
    assert (shared.count("zebra"), shared.count("kept"), shared.count("false")) == (0, 2, 1)
