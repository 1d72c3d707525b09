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


def test_it_shows_layout_counts_lengths_and_what_is_supervised(tmp_path, capsys):
    records = [{"question": "[red]Q\x1b[2J", "answer": "A", "id": 1}, {"question": "Q", "answer": ""}]
    (tmp_path / "data.json").write_text(json.dumps(records))
    main(["model=tiny", f"data.path={tmp_path}/data.json"])
    out, err = capsys.readouterr()
    assert "prompt and response (question, answer); columns not used: id" in out
    assert "32 tokens, of which 2 are supervised" in out
    assert "█" in out
    assert "[red]Q\\x1b[2J<|im_end|>\n<|im_start|>assistant\n⟦A<|im_end|>⟧" in out
    assert "Dropped 1 of 2 training records: no answer." in err
