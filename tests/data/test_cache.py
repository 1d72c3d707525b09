import resource
import shutil

import pytest

from framework import UserError

RECORDS = [{"q": "Q" * n, "a": str(n)} for n in range(1, 200)]


def flip(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


DAMAGE = {
    "overwritten": flip,
    "truncated": lambda file: file.write_bytes(file.read_bytes()[:-1]),
    "missing": lambda file: file.unlink(),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_any_damaged_file_has_the_cache_rebuilt_with_one_warning(load, capsys, kind):
    expected = load(RECORDS[:5]), load.dataset.summary()
    files = [file for file in load.dataset.splits["train"].folder.iterdir() if file.stat().st_size]
    assert len(files) == 5
    for file in files:
        DAMAGE[kind](file)
        for _ in range(2):
            assert (load(), load.dataset.summary()) == expected
        assert capsys.readouterr().err.count(f"{file.parent} is damaged") == 1


def test_a_folder_of_other_samples_counts_as_damaged(load):
    load(RECORDS[:1])
    other, expected = load.dataset.splits["train"].folder, load(RECORDS[1:2])
    shutil.copytree(other, load.dataset.splits["train"].folder, dirs_exist_ok=True)
    assert load() == expected


@pytest.mark.parametrize("name", ["tokens.bin", "mask.bin"])
def test_damage_during_a_run_is_not_trained_on(load, name):
    load(RECORDS[:1])
    samples = load.dataset.splits["train"].select(slice(None))
    flip(samples.folder / name)
    with pytest.raises(UserError, match=samples.folder.name):
        samples[0]


def test_a_full_disk_leaves_nothing_half_made(load, tmp_path):
    expected, limits = load(RECORDS, cache_dir=str(tmp_path / "roomy")), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(UserError, match=r"File too large.*data\.cache_dir"):
            load()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {file.suffix for file in (tmp_path / ".cache").iterdir()} <= {".lock"}
    assert load() == expected
