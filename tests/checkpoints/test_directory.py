from concurrent.futures import ThreadPoolExecutor

import pytest

from framework.checkpoints.directory import CheckpointDirectory, checkpoints_in, remove_checkpoint
from framework.checkpoints.files import emergency_name, step_name

FIRST, SECOND = step_name(1), step_name(1234567)
OLD, NEW = emergency_name("0123", 2), emergency_name("ab12", 3)
OTHERS = {"damaged-ab12-step-000001", "rescue-notes", "step-000001.bak"}


@pytest.fixture
def directory(tmp_path):
    directory = CheckpointDirectory(tmp_path)
    for name in FIRST, SECOND, OLD, NEW, *OTHERS:
        (tmp_path / name).mkdir()
    directory.staging(step_name(4), "edge").mkdir()
    return directory


def test_the_step_and_the_kind_are_read_from_a_folders_name(directory):
    found = {folder.path.name: (folder.step, folder.is_emergency) for folder in checkpoints_in(directory.own)}
    assert found == {FIRST: (1, False), SECOND: (1234567, False), OLD: (2, True), NEW: (3, True)}


@pytest.mark.parametrize(("emergency_saves", "kept"), [(None, {OLD, NEW}), ([NEW], {NEW}), ([], set())])
def test_tidying_deletes_only_staging_folders_and_unwanted_checkpoints(directory, emergency_saves, kept):
    directory.prune([FIRST, *OTHERS], emergency_saves)
    assert {path.name for path in directory.own.iterdir()} == {SECOND, *OTHERS, *kept}


def test_ranks_that_share_a_folder_can_prune_it_at_once(tmp_path):
    for step in range(300):
        (site := tmp_path / f"step-{step:06}/local").joinpath("model/templates").mkdir(parents=True)
        (site / "trainer.json").touch()

    def prune(_):
        while found := checkpoints_in(tmp_path)[:20]:
            for checkpoint in found:
                remove_checkpoint(checkpoint.path)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(prune, range(4)))
    assert not any(tmp_path.iterdir())
