"""The copies from which an emergency checkpoint is written."""

import torch

from framework.checkpoints import snapshots


def assert_saves_steps_4_and_3(kept, state, tmp_path):
    saved = {}
    kept.emergency_save(lambda step: tmp_path / str(step), lambda file, step, states: saved.update({step: states["a"]}))
    assert list(saved) == [4, 3]
    for step, found in saved.items():
        torch.testing.assert_close(found, {key: value * 0 + step for key, value in state.items()}, rtol=0, atol=0)


def test_each_of_the_last_two_steps_is_saved_whole_though_it_is_copied_in_the_background(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "_CHUNK_BYTES", 256)  # So a copy takes long, and the next update would overtake it.
    kept = snapshots.Snapshots(torch.device("cpu"))
    state = {"weight": torch.zeros(300, 301), "step": torch.zeros(()), "none": torch.zeros(0, 3), "number": 0}
    for step in range(1, 5):
        with kept.copied_after(step, lambda: {"a": dict(state)}):
            for key in state:
                state[key] += 1
    assert_saves_steps_4_and_3(kept, state, tmp_path)


def test_on_the_device_the_step_before_is_kept_beside_the_live_one(tmp_path):
    kept = snapshots.Snapshots(torch.device("cpu"))
    state = {"weight": torch.zeros(3, 2), "step": torch.zeros((), dtype=torch.int64), "number": 0}
    for step in range(1, 5):
        with kept.changing(step, lambda: {"a": dict(state)}, keeps_previous=True):
            for key in state:
                state[key] += 1
    assert_saves_steps_4_and_3(kept, state, tmp_path)
