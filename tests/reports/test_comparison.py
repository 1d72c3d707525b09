import base64
import json
import math
import random
import re
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest

from framework import UserError
from framework.config.composition import choices, compose, resolve
from framework.reports.comparison import Comparison
from framework.reports.intervals import t_quantile
from framework.reports.metrics import ShownMetrics
from framework.reports.page import render_page
from framework.reports.publish import publish
from framework.reports.thinning import thinned
from framework.runs.folder import Identity, RunFolder
from framework.runs.metrics import figures, spike_score, was_clipped


@pytest.fixture
def add_run(tmp_path):
    def add(*overrides, loss=1.0, clip_coef=1.0, name="run", status="finished", reason=None, val=None, **logged):
        folder, config = RunFolder(tmp_path / str(len(list(tmp_path.iterdir())))), resolve(compose(overrides))
        with folder.claimed(Identity(name, choices=choices(config)), config):
            pass
        clip = {"clip/max_grad_norm": 2.0, "clip/max_norm": 3.0, "clip/clip_coef": clip_coef, "clip/zero_grad_flag": 0}
        clip |= {key.replace("__", "/"): value for key, value in logged.items()}
        folder.append_metrics({"step": 1, "train/loss": loss, "train/tokens": 9, "perf/tokens_per_second": 9, **clip})
        if val is not None:
            folder.append_metrics({"step": 1, "val/loss": val})
        if status:
            folder.write_summary(status, reason, None)
        return folder

    return add


def test_a_group_stands_for_the_keys_that_it_brings(add_run, tmp_path):
    for overrides in ["optimizer/clip=zclip"], ["parallelism=ldt"], ["parallelism=ldt", "seed=1", "callbacks=[]"]:
        add_run(*overrides)
    assert Comparison.of([tmp_path]).differences == ["parallelism", "optimizer/clip", "seed"]


def test_a_setting_without_effect_is_told_from_one_with(add_run, tmp_path):
    for seed in 0, 1:
        for decay in 0.9, 0.99:
            add_run(f"seed={seed}", f"optimizer.clip.ema_decay={decay}", loss=1.0 + seed)
    assert Comparison.of([tmp_path]).notes == [
        "optimizer.clip.ema_decay changed nothing: the losses are the same at every step, since no step was clipped."
    ]


def test_a_policy_without_effect_is_found_though_its_keys_differ(add_run, tmp_path):
    for name in "fixed", "zclip":
        add_run(f"optimizer/clip={name}", clip_coef=2.0)
    assert Comparison.of([tmp_path]).notes == ["optimizer/clip changed nothing: the losses are the same at every step."]


def test_equal_runs_are_named_unless_all_are_equal(add_run, tmp_path):
    for name in "fixed", "zclip":
        add_run(f"optimizer/clip={name}", clip_coef=2.0)
    add_run("optimizer/clip=reference", loss=3.0, status="stopped")
    assert Comparison.of([tmp_path]).notes == [
        "optimizer/clip changed nothing between runs 0 and 1: the losses are the same at every step."
    ]


def test_students_quantiles_are_those_of_the_tables():
    assert list(map(t_quantile, [1, 2, 4, 9, 30])) == pytest.approx([12.706, 4.303, 2.776, 2.262, 2.042], abs=1e-3)


def test_seeds_make_one_row_and_differences_are_paired_by_seed(add_run, tmp_path):
    """The seeds differ by far more than the policies, so only pairing can tell that adagc is better."""
    losses = {"none": [1.1, 1.9, 3.3], "fixed": [1.0, 2.0, 3.0], "adagc": [0.91, 1.9, 2.89]}
    for lr, worse in (0.1, 0), (0.2, 5):
        for name, by_seed in losses.items():
            for seed in (2, 0, 1) if name == "adagc" else range(3):
                add_run(f"optimizer.lr={lr}", f"optimizer/clip={name}", f"seed={seed}", val=by_seed[seed] + worse)
    comparison = Comparison.of([tmp_path])
    rows = [dict(zip(comparison.header, row, strict=True)) for row in comparison.rows]
    assert [(row["run"], row["val/loss"], row["seeds"]) for row in rows[1::3]] == [
        ("3-5", "2.0000 ± 1.0000", "3"),
        ("12-14", "7.0000 ± 1.0000", "3"),
    ]
    # The margins are 4.303 times 0.2 and 0.01, over the root of 3.
    gains = ["+0.1000 (-0.3968 to +0.5968) noise", "-", "-0.1000 (-0.1248 to -0.0752) better"]
    assert [row["vs baseline"] for row in rows] == gains * 2
    assert Comparison.of([tmp_path], "optimizer/clip=adagc").values[1]["verdict"] == "worse"
    with pytest.raises(UserError, match="optimizer/clip=none, optimizer/clip=fixed"):
        Comparison.of([tmp_path], "seed=0")


def test_one_seed_allows_no_conclusion_and_a_lost_run_is_counted(add_run, tmp_path):
    for lr, seed, val in (1, 0, 2.0), (2, 0, 1.0), (2, 1, float("nan")):
        add_run(f"optimizer.lr={lr}", f"seed={seed}", val=val)
    comparison = Comparison.of([tmp_path])
    row = dict(zip(comparison.header, comparison.rows[1], strict=True))
    assert (row["seeds"], row["vs baseline"]) == ("1 of 2", "-1.0000")
    assert "One seed cannot tell that from noise" in comparison.finding


def test_a_row_is_paired_with_the_baseline_that_has_its_settings(add_run, tmp_path):
    for lr, val in (1, 5.0), (2, 3.0):
        add_run("optimizer=adamw", f"optimizer.lr={lr}", val=val)
    for lr, val in (1, 4.0), (2, 2.75), (3, 1.0):
        add_run("optimizer=muon", f"optimizer.lr={lr}", val=val)
    assert [row["vs_baseline"] for row in Comparison.of([tmp_path]).values] == [None, None, -1, -0.25, None]


def test_one_baseline_serves_all_settings_of_another_option(add_run, tmp_path):
    add_run("optimizer/clip=fixed", val=3.0)
    for decay, val in (0.5, 2.0), (0.9, 2.5):
        add_run(f"optimizer.clip.ema_decay={decay}", val=val)
    assert [row["vs_baseline"] for row in Comparison.of([tmp_path]).values] == [None, -1, -0.5]


def test_runs_without_a_common_seed_allow_no_conclusion(add_run, tmp_path):
    add_run("optimizer/clip=fixed", val=3.0)
    add_run("seed=1", val=2.0)
    assert "Sweep the same seeds for all" in Comparison.of([tmp_path]).finding


def test_a_seed_that_ends_early_is_pointed_out_and_does_not_cut_the_band(add_run, tmp_path):
    add_run("optimizer/clip=fixed", val=3.0)
    add_run("seed=0", loss=1.0, val=9.0, status="stopped")
    add_run("seed=1", loss=3.0).append_metrics({"step": 2, "train/loss": 0.5})
    comparison = Comparison.of([tmp_path])
    steps, losses = comparison.groups[1].series("train/loss")
    assert (steps.tolist(), losses.mean(axis=0).tolist()) == ([1, 2], [2, 0.5])
    assert "stopped early counts" in comparison.notes[-1]


def test_a_step_counts_as_clipped_though_the_largest_tensor_was_not():
    assert [was_clipped({"clip/clip_coef": 1.0, "clip/clipped_tensors": count}) for count in (0, 2)] == [False, True]


def test_capped_steps_caught_steps_and_tensors_are_counted_apart():
    def row(norm, threshold, tensors):
        clip = {"max_grad_norm": norm, "max_norm": threshold, "clip_coef": 1.5, "clipped_tensors": tensors}
        clip |= {"zero_grad_flag": 0} if tensors else {"zero_grad_flag": 0, "clip_coef": max(1, norm / threshold)}
        return {"step": 1, "perf/tokens_per_second": 1} | {f"clip/{name}": value for name, value in clip.items()}

    counts = figures([row(7, 1, 0), row(7, 1, 4), row(0.9, 0.5, 0), row(0.9, 1, 3), row(0.2, 0.5, 0)], cap=1)
    assert [counts[key] for key in ("capped_steps", "caught_steps", "steps_at_cap", "clipped_tensors")] == [2, 1, 3, 7]


@pytest.mark.parametrize(
    ("steps", "spikes"), [(30, []), (30, [12, 16, 19]), (22, [3, 20, 21]), (3000, []), (3000, [900])]
)
def test_the_spike_score_finds_the_jumps_of_a_falling_curve_and_no_others(steps, spikes):
    generator = random.Random(0)
    losses = [1 + 5 * math.exp(-step / 5) + generator.gauss(0, 0.15) for step in range(steps)]
    for step in spikes:
        losses[step] = 10.0
    assert spike_score(losses) == len(spikes) / steps
    assert (spike_score([*losses, None]), spike_score(losses[:9])) == ((len(spikes) + 1) / (steps + 1), None)


def decays(add_run, by_decay, **logged):
    for decay, by_seed in by_decay.items():
        for seed, val in enumerate(by_seed):
            add_run(f"optimizer.clip.ema_decay={decay}", f"seed={seed}", loss=val, val=val, **logged)


def test_the_finding_names_the_best_value_its_lead_and_its_ties(add_run, tmp_path, capsys):
    """The lead of 0.2, 0.21 and 0.19 has a margin of 4.303 times 0.01, over the root of 3."""
    decays(add_run, {0: [1.2, 2.21, 3.19], 0.9: [1.11, 1.91, 3.01], 0.99: [1, 2, 3]})
    publish(comparison := Comparison.of([tmp_path]), tmp_path / "report.html", None)
    assert comparison.finding == (
        "ema_decay=0.99 is best: its val/loss is 0.2 lower than with ema_decay=0 (95% interval 0.18 to 0.22, 3 seeds). "
        "It ties with ema_decay=0.9. About 787 seeds would distinguish it from ema_decay=0.9."
    )
    assert capsys.readouterr().out.startswith("ema_decay=0.99 is best")
    page = (tmp_path / "report.html").read_text()
    assert page.index(comparison.finding) < page.index("<table")


@pytest.mark.parametrize(
    ("logged", "ending"),
    [
        (
            {"clip__max_norm": 1.0, "clip_coef": 2},
            "The decay could not act: the cap was the threshold in 1 of 1 steps.",
        ),
        (
            {"clip__max_norm": 1.0, "clip__clipped_tensors": 3},
            "tensors, while the cap was the threshold in 1 of 1 steps. About 40 seeds would distinguish them.",
        ),
        ({"clip__clipped_tensors": 3}, "is within noise. About 40 seeds would distinguish them."),
        ({}, "The decay could not act: the moving threshold caught 0 of 1 steps."),
        ({"clip__max_norm": 0.5, "clip_coef": 4}, "About 40 seeds would distinguish them."),
    ],
)
def test_a_tie_comes_with_its_cause_or_with_the_seeds_that_would_tell(add_run, tmp_path, logged, ending):
    decays(add_run, {0.9: [1.25, 1.85, 3.2], 0.99: [1, 2, 3]}, **logged)
    finding = Comparison.of([tmp_path]).finding
    assert finding.startswith("They tie: the largest lead, 0.1 in val/loss") and finding.endswith(ending)


def test_a_noisy_leader_does_not_hide_a_clear_difference(add_run, tmp_path):
    decays(add_run, {0: [1.2, 2.21, 3.19], 0.9: [1, 2, 3], 0.99: [0.1, 3, 2]})
    finding = Comparison.of([tmp_path]).finding
    assert finding.startswith("ema_decay=0.9 is better than the baseline. None is clearly the best")


@pytest.mark.parametrize(
    ("by_seed", "opening"),
    [
        ([1.2, 2.21, 3.19, math.nan], "1 of 4 with ema_decay=0.9. ema_decay=0 is best: its val/loss is 0.2 lower"),
        ([math.nan] * 4, "4 of 4 with ema_decay=0.9."),
    ],
)
def test_lost_seeds_open_the_finding_and_do_not_move_their_setting_up(add_run, tmp_path, by_seed, opening):
    decays(add_run, {0: [1, 2, 3, 9], 0.9: by_seed})
    assert Comparison.of([tmp_path]).finding.startswith(
        f"Runs that ended without a finite val/loss are left out: {opening}"
    )


def test_a_moving_mean_that_sticks_at_the_caps_value_is_not_the_cap():
    row = {"step": 1, "clip/zero_grad_flag": 0, "perf/tokens_per_second": 1, "clip/clip_coef": 3, "clip/max_norm": 1}
    counts = figures([row | {"clip/moving_avg_max_grad_norm": 1}], cap=1)
    assert [counts[key] for key in ("capped_steps", "caught_steps", "steps_at_cap")] == [0, 1, 0]


def test_training_losses_of_other_options_are_not_ranked(add_run, tmp_path):
    for smoothing in 0, 0.3:
        add_run(f"objective.label_smoothing={smoothing}", loss=2 + smoothing, val=2 - smoothing)
    assert Comparison.of([tmp_path], metrics=["train/loss"]).finding.startswith("These runs are not ranked")
    assert "of label_smoothing=0.3 over label_smoothing=0" in Comparison.of([tmp_path]).finding


@pytest.mark.parametrize(
    ("metric", "key", "is_ranked"),
    [("val/math/loss", "template", False), ("val/score", "template", True), ("val/score", "val_path", False)],
)
def test_a_score_is_ranked_across_templates_and_nothing_across_data(add_run, tmp_path, metric, key, is_ranked):
    for value in "plain", "chatml":
        add_run(f"data.{key}={value}", **{metric.replace("/", "__"): len(value)})
    runs = [replace(run, inputs={"val": run.setting(f"data.{key}")}) for run in Comparison.of([tmp_path]).runs]
    assert (ShownMetrics.of(runs, [metric]).obstacle is None) == is_ranked


def test_runs_with_other_objectives_are_judged_by_the_plain_cross_entropy(add_run, tmp_path):
    for beta, own, plain in (0.1, 0.9, 1.0), (0.5, 0.2, 3.0):
        last = add_run("objective=dpo", f"objective.beta={beta}", val=own, val__cross_entropy=plain)
    assert "lead is 2 in val/cross_entropy, of beta=0.1 over beta=0.5" in Comparison.of([tmp_path]).finding
    assert Comparison.of([tmp_path], metrics=["val/cross_entropy"]).finding == Comparison.of([tmp_path]).finding
    by_loss = Comparison.of([tmp_path, last.path], metrics=["val/loss"])
    assert by_loss.finding.startswith("These runs are not ranked") and "vs baseline" not in by_loss.header


def test_losses_on_other_tokens_are_not_ranked(train):
    runs = [train("trainer.steps=1", "callbacks=[evaluate]", f"data.template={name}") for name in ("plain", "chatml")]
    assert "not ranked: val/loss" in Comparison.of([run.path for run in runs]).finding
    final = runs[0].summary()["final"]
    assert final["val/cross_entropy"] == pytest.approx(final["val/loss"], rel=1e-9)


def test_a_failed_seed_is_left_out_of_its_rows_numbers(add_run, tmp_path):
    add_run("seed=0", val=2.0).append_metrics({"step": 9, "clip/zero_grad_flag": 0, "perf/tokens_per_second": 9})
    add_run("seed=1", status="failed")
    assert Comparison.of([tmp_path]).rows[0][1:4] == ["all seeds", "1 finished, 1 failed", "9"]


def test_long_curves_are_thinned_and_keep_their_extremes(add_run, tmp_path):
    losses = np.random.default_rng(0).normal(2, 0.1, 30_000)
    losses[[777, 20_001]] = 9, -9
    steps, kept = thinned(np.arange(len(losses)), losses)
    assert len(steps) <= 1002 and {0, 777, 20_001, len(losses) - 1} <= set(steps) and (kept == losses[steps]).all()

    (first,) = (run := add_run()).metrics()
    rows = (
        first | {"step": n, "train/loss": each, "clip/max_grad_norm": abs(each)} for n, each in enumerate(losses, 1)
    )
    (run.path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert len(render_page(Comparison.of([tmp_path]))) < 300_000


def test_a_run_that_is_still_writing_is_unfinished(add_run, tmp_path):
    with (add_run(status=None).path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 2, "tra')
    assert Comparison.of([tmp_path]).rows == [["0", "run", "unfinished", "1", "-", "-", "9"]]


def test_a_newer_format_is_refused(add_run, tmp_path):
    (add_run().path / "run.json").write_text('{"format": 2}')
    with pytest.raises(UserError, match="format 2"):
        Comparison.of([tmp_path])


def test_names_and_overrides_stay_text(add_run, tmp_path, capsys):
    nasty = "<script>alert(1)</script>[/red]$x^$ :smile:"
    add_run(f"data.path='{nasty}'", name=nasty, status="failed", reason=f"{nasty}\x1b[2J")
    add_run(loss=float("nan"))
    publish(Comparison.of([tmp_path]), tmp_path / "report.html", None)

    out, page = capsys.readouterr().out, (tmp_path / "report.html").read_text()
    assert out.count(nasty) == 2
    assert "\x1b" not in out
    assert "<script" not in page
    assert "&lt;script&gt;alert(1)" in page
    sources = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert len(sources) == 4
    assert all(source.startswith("data:image/svg+xml;base64,") for source in sources)
    chart = ElementTree.fromstring(base64.b64decode(sources[0].split(",")[1]))
    assert f"0: path={nasty}" in chart.itertext()


def test_runs_that_differ_in_a_codec_or_in_keys_that_one_lacks_are_told_apart(train):
    cases = [], ["link/codec=bf16"], ["model=tiny_mtp"]
    comparison = Comparison.of([train(*case, "trainer.steps=1").path for case in cases])
    assert comparison.differences[:2] == ["link/codec", "model.architecture.mtp_num_layers"]
    assert [run.setting("link/codec") for run in comparison.runs] == ["none", "bf16", "none"]
