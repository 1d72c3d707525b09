"""Models on the Hub, from a cache in its layout that the tests fill. Nothing is downloaded."""

import json
import shutil

import pytest

from framework import UserError
from tests import oracle

OLD = "a" * 40
NEW = "b" * 40


@pytest.fixture
def move_main(models, tmp_path, monkeypatch):
    """team/model has two commits with different weights. This points its main branch at one."""
    repository = tmp_path / "hub/models--team--model"
    for commit, factor in (OLD, 1), (NEW, 2):
        folder = shutil.copytree(models["shallow"], repository / "snapshots" / commit)
        model = oracle.load(folder)
        model.model.norm.weight.data *= factor
        model.save_pretrained(folder)
    (repository / "refs").mkdir()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return (repository / "refs/main").write_text


def revisions(run):
    return json.loads((run.path / "run.json").read_text())["starts"][-1]["revisions"]


def test_a_resumed_run_and_its_export_keep_the_commit_though_main_has_moved(train, move_main, horseshoe, tmp_path):
    common = "model=smollm2", "model.path=team/model", "peft=lora", "callbacks=[checkpoint]"
    move_main(OLD)
    first = train(*common)
    move_main(NEW)
    elsewhere = train(*common, "trainer.steps=3", f"trainer.resume={first.path}")
    train(*common, "trainer.steps=3", "trainer.resume=auto", folder=first)
    assert revisions(first) == revisions(elsewhere) == {"models/team/model@main": OLD}
    assert horseshoe("export", first.path, "--to", tmp_path / "merged") == 0

    fresh = train(*common)
    pinned = train(*common, f"model.revision={OLD}")
    assert revisions(fresh) == {"models/team/model@main": NEW}
    assert pinned.metrics()[0]["train/loss"] == first.metrics()[0]["train/loss"] != fresh.metrics()[0]["train/loss"]


def test_a_revision_that_does_not_exist_is_named(train, move_main, models):
    with pytest.raises(UserError, match=r"model\.revision=v2"):
        train("model=smollm2", "model.path=team/model", "model.revision=v2")
    with pytest.raises(UserError, match=r"model\.revision=v2.* model\.path="):
        train("model=smollm2", f"model.path={models['shallow']}", "model.revision=v2")
