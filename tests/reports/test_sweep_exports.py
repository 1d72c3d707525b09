import itertools

import pytest

from framework.config.composition import choices, compose, resolve
from framework.reports.comparison import Comparison
from framework.reports.sweep_exports import is_best_so_far, remove_beaten_exports
from framework.runs.folder import Identity, RunFolder


def kept_by(sweep, jobs):
    """Each job is its name, its config, its validation metrics at each step, and the step that it would export."""
    for name, config, by_step, step in jobs:
        folder, exports = RunFolder(sweep / name), {}
        with folder.claimed(Identity(name, sweep.name, choices=choices(config)), config):
            pass
        for number, metrics in enumerate(by_step, start=1):
            folder.append_metrics(row := {"step": number, **metrics})
        if is_best_so_far(folder.path, row, step):
            (folder.path / "hf").mkdir()
            (folder.path / "hf/model.safetensors").touch()
            exports = {"hf/model.safetensors": None}
        folder.write_summary("finished", None, None, exports, step if exports else None)
        remove_beaten_exports(sweep)
    remove_beaten_exports(sweep, Comparison.of([sweep]).metrics.judged)
    return [folder.parent.name for folder in sweep.glob("*/hf")]


@pytest.mark.parametrize(("other_beta", "winner"), [(0.5, "likely"), (0.1, "other")])
def test_in_any_order_the_job_stays_that_is_best_by_the_whole_sweeps_metric(tmp_path, other_beta, winner):
    """One job with another objective makes the cross-entropy the judge of all."""
    results = {"likely": (0.1, 0.6, 1.0), "unlikely": (0.1, 0.4, 2.0), "other": (other_beta, 0.3, 1.6)}
    jobs = [
        (
            name,
            resolve(compose(["objective=dpo", f"objective.beta={beta}"])),
            [{"val/loss": own, "val/cross_entropy": plain}],
            1,
        )
        for name, (beta, own, plain) in results.items()
    ]
    for number, order in enumerate(itertools.permutations(jobs)):
        assert kept_by(tmp_path / str(number), order) == [winner]


def test_a_job_is_judged_by_the_step_that_it_exports(tmp_path):
    config = resolve(compose([]))
    overfit = "overfit", config, [{"val/loss": 1.0}, {"val/loss": 2.5}], 1
    steady = "steady", config, [{"val/loss": 3.0}, {"val/loss": 2.0}], 2
    diverged = "diverged", config, [{"val/loss": 0.5}, {"val/loss": float("nan")}], 2
    assert kept_by(tmp_path / "a", [overfit, steady, diverged]) == ["overfit"]
    assert kept_by(tmp_path / "b", [diverged, steady, overfit]) == ["overfit"]
