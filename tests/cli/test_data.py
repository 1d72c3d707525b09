import json

import pytest

from framework.cli.data import main
from tests import oracle


@pytest.fixture
def overrides(models, uneven):
    return [f"model.path={models['tied']}", f"data.path={uneven}/train.jsonl", f"data.val_path={uneven}/val.jsonl"]


def test_json_gives_every_samples_ids_and_mask(overrides, models, uneven, capsys):
    main(["--json", *overrides, "--part", "val"])
    expected = [
        {"input_ids": tokens.tolist(), "mask": (labels != -100).int().tolist()}
        for tokens, labels in oracle.read_samples(uneven / "val.jsonl", models["tied"])
    ]
    assert list(map(json.loads, capsys.readouterr().out.splitlines())) == expected


def test_it_shows_the_data_format_counts_lengths_and_what_is_supervised(tmp_path, capsys):
    records = [{"question": "[red]Q\x1b[2J", "answer": "A", "id": 1}, {"question": "Q", "answer": ""}]
    (tmp_path / "data.json").write_text(json.dumps(records))
    main(["model=tiny", f"data.path={tmp_path}/data.json"])
    out, err = capsys.readouterr()
    assert "prompt and response (question, answer); columns not used: id" in out
    assert "32 tokens, of which 2 are supervised" in out
    assert "█" in out
    assert "[red]Q\\x1b[2J<|im_end|>\n<|im_start|>assistant\n⟦A<|im_end|>⟧" in out
    assert "Dropped 1 of 2 training records: no answer." in err


def test_it_reports_on_all_records_of_every_split(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.csv").write_text(f"q,a\nQ,A\nQ,A\nR,B\nS,\nT,{'long' * 9}\n")
    (tmp_path / "b.csv").write_text("q,a\nQ,A\nR,other\nU,C\n")
    main(["model=tiny", "data.path=a.csv", "data.val_path={mine:b.csv}", "data.max_length=30", "--part", "val/mine"])
    out, err = capsys.readouterr()
    rows = [" ".join(line.split()) for line in out.splitlines()]
    assert "split records dropped truncated samples duplicates also in training prompt in training" in rows
    assert {"training 5 1 1 4 1", "validation 3 0 0 3 0 1 2", "validation (mine) 3 0 1 2"} <= set(rows)
    assert {"training: a.csv", "validation: b.csv", "⟦other<|im_end|>⟧"} <= set(rows)
    assert "truncated to 30 tokens. The first is a.csv, line 6." in err
