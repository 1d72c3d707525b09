"""No record is dropped or learned on a guess."""

import json

import pandas
import pytest

from framework import UserError
from tests.data.chatml import pair

GOOD = pair("Q", "good")


def marked(column, *marks, answer="response"):
    return [{"prompt": "Q", answer: f"A{n}", column: mark} for n, mark in enumerate(marks)]


def saved(folder, records):
    """The names of files with these records, in each format."""
    table = pandas.DataFrame(records)
    table.to_json(folder / "a.jsonl", orient="records", lines=True)
    table.to_csv(folder / "a.csv", index=False)
    pandas.json_normalize(records).to_csv(folder / "flat.csv", index=False)
    table.to_parquet(folder / "a.parquet")
    table.map(lambda cell: json.dumps(cell) if isinstance(cell, dict) else cell).to_parquet(folder / "text.parquet")
    table.to_excel(folder / "a.xlsx", index=False)
    return "a.jsonl", "a.csv", "flat.csv", "a.parquet", "text.parquet", "a.xlsx"


@pytest.mark.parametrize(("column", "answer"), [("label", "completion"), ("kto_tag", "output")])
def test_a_published_mark_is_followed_unless_the_filter_names_it(load, tmp_path, column, answer):
    for name in saved(tmp_path, marked(column, False, True, answer=answer)):
        assert load(name=name) == [pair("Q", "A1")]
        assert len(load(name=name, filter={column: "all"})) == 2


@pytest.mark.parametrize(
    ("records", "column", "kept"),
    [
        (marked("label", False, True), "label", True),
        (marked("label", 0, 1, answer="completion"), "label", 1),
        (marked("isCorrect", "No", "Yes"), "is_correct", "yes"),
        (marked("flagged", True, None), "flagged", None),
        (marked("rejected", "yes", "no"), "rejected", "no"),
        (marked("metadata", {"judge": {"reward": 0.0}}, {"judge": {"reward": 1.0}}), "metadata.judge.reward", 1),
        (marked("Correct (Y/N)", "n", "y"), "correct_y_n", "y"),
        (marked("stage", "test_ood", "train"), "stage", "train"),
        (marked("split", "test", "train"), "split", "train"),
        (marked("group", "Dev", "Train"), "group", "train"),
    ],
)
def test_a_column_in_doubt_stops_the_run_in_every_format_until_the_filter_names_it(
    load, tmp_path, records, column, kept
):
    for name in saved(tmp_path, records):
        with pytest.raises(UserError, match=rf"(?s)'{column}'.* \(1\), .*data.filter.{column}=all"):
            load(name=name)
        assert load(name=name, filter={column: kept}) == [pair("Q", "A1")], name
        assert len(load(name=name, filter={column: "all"})) == 2


@pytest.mark.parametrize(
    "records",
    [
        marked("label", *[0] * 300, *[1] * 300, 2, 3),
        marked("rating", 1, 3, 5),
        marked("reward", 1, 1),
        marked("language", "en", "de"),
        marked("topic", "train", "bus"),
        marked("split", "train", "train"),
        [{"q": "Q", "a": {"label": spam}} for spam in (True, False)],
    ],
)
def test_any_other_column_is_merely_unused(load, records):
    assert len(load(records)) == len(records)
    assert not load.dataset.record_counts["train"].warnings


def test_the_whole_file_counts_and_so_do_all_the_files_of_an_entry(load, tmp_path):
    with pytest.raises(UserError, match=r"1 \(5,000\), 0 \(1\)"):
        load(marked("reward", *[1] * 5000, 0), max_samples=1)
    for name, mark in ("shard-0.jsonl", 0), ("shard-1.jsonl", 1):
        assert len(load(marked("reward", mark), name)) == 1
    with pytest.raises(UserError, match=r"data.filter.reward=1"):
        load(name="shard-*.jsonl")


def test_the_question_shows_every_value_and_an_unknown_one_is_no_third(load):
    with pytest.raises(UserError, match=r"calibration \(1\), train \(1\), test \(1\)"):
        load(marked("usage", "calibration", "train", "test"))
    with pytest.raises(UserError, match=r"data.filter.passed=true"):
        load(marked("passed", True, False, "#N/A"))


def test_splits_are_noticed_in_a_column_of_many_values(load):
    with pytest.raises(UserError, match=r"data\.filter\.usage=all"):
        load(marked("usage", *range(99), "train", "test"))


def test_a_verdict_on_a_message_is_asked_about(load):
    def chat(answer, rating):
        return {"messages": [{"role": "user", "content": "Q"}, {"role": "gpt", "content": answer, "rating": rating}]}

    with pytest.raises(UserError, match=r"data\.filter\.messages\.rating=1"):
        load([chat("bad", -1), chat("good", 1)])
    assert load(filter={"messages": {"rating": 1}}) == [GOOD]


def test_a_file_that_is_all_of_another_split_is_not_trained_on_unasked(load):
    with pytest.raises(UserError, match=r"(?s)test_sft.*data.filter.split=all"):
        load(marked("split", "test_sft", "test_sft"))


def test_held_out_data_takes_the_filter_but_for_the_training_split(load, tmp_path):
    rows = [{"q": "Q", "a": f"{split}{ok}", "split": split, "ok": ok} for split in ("train", "test") for ok in (0, 1)]
    path, kept = str(tmp_path / "data.jsonl"), {"split": "train", "ok": 1}
    with pytest.raises(UserError, match=r"filter:\{split:test\} in its entry"):
        load(rows, filter=kept, val_path=path)
    assert load(filter=kept, val_path={"path": path, "filter": {"split": "test", "ok": 1}}) == [pair("Q", "train1")]
    assert len(load.dataset.splits["val"]) == 1
    load(rows[2:], "val.jsonl", path=path, filter=kept, val_path=str(tmp_path / "val.jsonl"))
    assert len(load.dataset.splits["val"]) == 1
    topics = {"path": str(tmp_path / "topics.jsonl"), "filter": {"topic": "strength training"}}
    load(marked("topic", "strength training", "diet"), "topics.jsonl", val_path=topics["path"], **topics)
    assert len(load.dataset.splits["val"]) == 1
    load([{"q": "Q", "a": "A"}], "val.jsonl", path=path, filter=kept, val_path=str(tmp_path / "val.jsonl"))
    assert len(load.dataset.splits["val"]) == 1


def test_any_column_can_be_filtered_and_a_wrong_name_is_refused(load):
    records = marked("Language Code", "en", "de", "fr", None)
    assert load(records, filter={"language_code": ["en", "fr"]}) == [pair("Q", "A0"), pair("Q", "A2")]
    assert load.dataset.summary()["dropped"] == {"another value in 'language_code' than en or fr": 2}
    with pytest.raises(UserError, match=r"data\.filter.*langage"):
        load(filter={"langage": "en"})


def test_a_score_has_a_minimum_also_inside_an_object(load):
    assert load(marked("Rating", 3, 5, 2.5, None), columns={"score": "rating"}, min_score=4) == [pair("Q", "A1")]
    assert load.dataset.summary()["dropped"] == {"a score under 4": 2, "no score in 'rating'": 1}
    assert len(load(marked("meta", {"reward": 0}, {"reward": 1}), columns={"score": "meta.reward"}, min_score=0)) == 2
    with pytest.raises(UserError, match=r"data.columns.score.*data.min_score"):
        load(min_score=4)
