"""Entries with settings of their own, named validation sets, and folders that hold several splits."""

import json
import os
import pickle
import re
from collections import Counter

import datasets
import pytest

from framework import UserError
from framework.data.store.batches import Batches
from tests.data.chatml import pair, turn


@pytest.fixture(autouse=True)
def write(tmp_path, monkeypatch):
    """Writes a file whose questions are its name, and whose answers count from 0."""
    monkeypatch.chdir(tmp_path)

    def run(name, count=1, columns=("q", "a")):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        records = (dict(zip(columns, (name, str(n)), strict=True)) for n in range(count))
        (tmp_path / name).write_text("".join(json.dumps(record) + "\n" for record in records))

    run("a.jsonl", 5), run("b.jsonl", 20)
    return run


def origins(load, samples):
    """The file and the number of each sample."""
    texts = (load.tokenizer.decode(sample.tokens) for sample in samples)
    return [(match[1], int(match[2])) for text in texts if (match := re.search(r"(?s)user\n(.*?)<.*\n(\d+)<", text))]


def stream(load, batch_size, steps, seed=0, shuffle=True):
    batches = Batches(pickle.loads(pickle.dumps(load.dataset.splits["train"])), batch_size, seed, shuffle, (), 258)
    return origins(load, [sample for step in steps for sample in batches[step]])


def test_each_entry_has_its_own_columns_system_prompt_and_limit(load, write):
    write("c.jsonl", 9, columns=("frage", "antwort"))
    own = {"path": "c.jsonl", "columns": {"prompt": "frage", "response": "antwort"}, "max_samples": 2, "system": "S"}
    assert load(path=[{"path": "a.jsonl", "max_samples": 1}, own]) == [
        pair("a.jsonl", "0"),
        *(turn("system", "S") + pair("c.jsonl", answer) for answer in "01"),
    ]
    assert load.dataset.summary()["records"] == 3


def test_weights_are_shares_of_every_batch_and_each_entry_is_used_up_before_it_repeats(load):
    load(path=[{"path": "a.jsonl", "weight": 3}, "b.jsonl"])
    drawn = stream(load, 4, range(1, 41))
    for start in range(0, 160, 4):
        assert Counter(name for name, _ in drawn[start : start + 4]) == {"a.jsonl": 3, "b.jsonl": 1}
    for file, size in ("a.jsonl", 5), ("b.jsonl", 20):
        numbers = [number for name, number in drawn if name == file]
        passes = [tuple(numbers[start : start + size]) for start in range(0, len(numbers), size)]
        assert all(sorted(each) == list(range(size)) for each in passes) and len(set(passes)) > 1
    assert [n for name, n in stream(load, 4, [1, 2], shuffle=False) if name == "a.jsonl"] == [0, 1, 2, 3, 4, 0]


def test_a_mixtures_order_depends_on_the_seed_and_the_step_alone(load, write):
    write("c.jsonl", 3)
    load(
        path=[
            {"path": f"{name}.jsonl", "weight": weight} for name, weight in zip("abc", (0.7, 0.29, 0.01), strict=True)
        ]
    )
    drawn = stream(load, 300, [1])
    assert Counter(name for name, _ in drawn) == {"a.jsonl": 210, "b.jsonl": 87, "c.jsonl": 3}
    assert stream(load, 1, range(300, 0, -1))[::-1] == stream(load, 6, range(1, 51)) == drawn
    assert stream(load, 300, [1], seed=1) != drawn
    assert len(stream(load, 2, [10**12])) == 2


def test_the_fingerprint_tells_weights_apart_and_not_spellings(load):
    def fingerprint(*entries):
        load(path=list(entries))
        return load.dataset.splits["train"].fingerprint()

    plain = fingerprint("a.jsonl", "b.jsonl")
    assert (
        plain == fingerprint({"path": "a.jsonl"}, {"path": "b.jsonl", "max_samples": 99}) == fingerprint("[ab].jsonl")
    )
    assert len({plain, *(fingerprint({"path": "a.jsonl", "weight": weight}, "b.jsonl") for weight in (1, 2))}) == 3


def test_max_samples_reads_no_further_than_it_needs(load, tmp_path):
    with (tmp_path / "b.jsonl").open("a") as file:
        file.write("not JSON")
    assert load(path="b.jsonl", max_samples=3) == [pair("b.jsonl", answer) for answer in "012"]
    load(path=["a.jsonl", {"path": "b.jsonl", "weight": 3}], val_path="b.jsonl", max_samples=4)
    assert origins(load, load.dataset.splits["train"]) == [("a.jsonl", 0), *(("b.jsonl", n) for n in range(3))]
    assert len(load.dataset.splits["val"]) == 4


@pytest.mark.parametrize(
    "val_path",
    [{"x": "a.jsonl", "y": ["b.jsonl"]}, [{"path": "a.jsonl", "name": "x"}, {"path": "b.jsonl", "name": "y"}]],
)
def test_named_validation_sets_are_splits_beside_their_union(load, val_path):
    load(path="a.jsonl", val_path=val_path)
    sizes = {split: len(samples) for split, samples in load.dataset.splits.items()}
    assert sizes == {"train": 5, "val": 25, "val/x": 5, "val/y": 20}
    assert [load.dataset.summary()[split]["also_in_training"] for split in ("val/x", "val/y")] == [5, 0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"path": [{"path": "a.jsonl", "wieght": 2}]},
            "data.path.0.wieght.*data.path.0.weight",
        ),
        ({"path": ["a.jsonl", {"path": "b.jsonl", "weight": 0}]}, "data.path.1.weight=0"),
        ({"path": [{"weight": 2}]}, "data.path.0.path"),
        ({"path": {"path": "a.jsonl", "columns": {"promt": "q"}}}, "data.path.columns.prompt"),
        ({"val_path": [{"path": "b.jsonl", "weight": 2}]}, "data.val_path .*b.jsonl .*weight"),
        ({"val_path": {"a/b": "b.jsonl"}}, "data.val_path .*'a/b'"),
        (
            {"path": ["a.jsonl", {"path": "b.jsonl", "weight": 2}], "max_samples": 1},
            "data.path=b.jsonl.*data.max_samples",
        ),
        ({"revision": "v1"}, "data.revision=v1"),
    ],
)
def test_a_mistake_in_an_entry_is_named(load, settings, message):
    with pytest.raises(UserError, match=message):
        load(**{"path": "a.jsonl"} | settings)


CARD = "---\nconfigs:\n- config_name: default\n  %s\n---\nText"
FOLDERS = {
    "shards": ("data/train-00000-of-00001 data/validation-00000-of-00001 data/test-00000-of-00001", None),
    "folders": ("train/test_cases dev/0 test/0", None),
    "words": ("self_training self_eval", None),
    "others beside the splits": ("my_train latest my_valid holdout", None),
    "no splits": ("a more/b", None),
    "a card": ("a b/0 b/deep/1 unlisted", CARD % "data_files: [{split: train, path: a*}, {split: test, path: b/**}]"),
    "a card with one split": ("a b test", CARD % "data_files: [a.jsonl, test.jsonl]"),
    "a card with a folder": ("en/train en/test de/train", CARD % "data_dir: en"),
    "a card without configs": ("train test", "---\nlicense: mit\n---\nText"),
}


@pytest.mark.parametrize("name", FOLDERS)
def test_a_folders_splits_are_those_of_datasets(load, write, tmp_path, name):
    files, card = FOLDERS[name]
    for file in files.split():
        write(f"set/{file}.jsonl", 2)
    if card:
        (tmp_path / "set/README.md").write_text(card)
    theirs = datasets.load_dataset_builder(str(tmp_path / "set"), cache_dir=tmp_path / "cache").config.data_files
    expected = {
        str(split).replace("validation", "val"): [os.path.relpath(file) for file in each]
        for split, each in theirs.items()
    }
    load(path="set")
    assert load.dataset.files == expected
    left_out = {f"set/{file}.jsonl" for file in files.split()} - set(expected["train"])
    assert all(file in load.dataset.warnings()[0] for file in left_out)
    load(path="set", **{f"{split}_path": "set" for split in expected if split != "train"})
    assert load.dataset.files == expected


@pytest.mark.parametrize(
    ("files", "card", "message"),
    [
        ("test other", None, "data.path=set .*set@SPLIT"),
        ("Train Test", None, "seem to be held out"),
        ("train_data/train train_data/test", None, "seem to be held out"),
        ("a b", "---\nconfigs: [{data_files: [{split: test, path: b*}\n---\n", "cannot resolve"),
        ("a b", CARD % "data_files: [{split: test}]", "cannot resolve"),
        ("a b", CARD % "data_files: [a.jsonl, gone.jsonl]", "cannot resolve"),
        ("a b", CARD % "data_files: ['memory://a.jsonl']", "is not in the folder"),
    ],
)
def test_a_folder_whose_training_files_are_in_doubt_is_refused(load, write, tmp_path, files, card, message):
    for file in files.split():
        write(f"set/{file}.jsonl")
    if card:
        (tmp_path / "set/README.md").write_text(card)
    with pytest.raises(UserError, match=message):
        load(path="set")


def test_a_subset_and_a_split_can_be_named(load, write, tmp_path):
    for file in "en/train", "en/test", "de/train":
        write(f"set/{file}.jsonl")
    configs = [{"config_name": name, "data_dir": name} for name in ("en", "de")]
    (tmp_path / "set/README.md").write_text(f"---\nconfigs: {configs}\n---\n")
    with pytest.raises(UserError, match=r"data.path=set .*'en', 'de'"):
        load(path="set")
    load(path="set:en")
    assert load.dataset.files == {"train": ["set/en/train.jsonl"], "test": ["set/en/test.jsonl"]}
    load(path="set:en@test")
    assert load.dataset.files == {"train": ["set/en/test.jsonl"]}


def test_a_pattern_is_read_as_it_is_given(load, write):
    write("set/test.jsonl"), write("set/train.jsonl")
    assert len(load(path="set/*.jsonl")) == 2
    (warning,) = load.dataset.warnings()
    assert "set/test.jsonl" in warning


def test_a_folder_that_datasets_saved(load):
    splits = {split: datasets.Dataset.from_list([{"q": "Q", "a": split}]) for split in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk("set")
    datasets.load_from_disk("set").map(lambda record: record)  # This leaves a copy in the folder.
    assert (load(path="set"), list(load.dataset.splits)) == ([pair("Q", "train")], ["train", "test"])
