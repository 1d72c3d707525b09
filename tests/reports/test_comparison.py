import base64
import re
from xml.etree import ElementTree

import pytest

from framework import UserError
from framework.launch.config import choices, compose, resolve
from framework.reports.comparison import Comparison
from framework.reports.publish import publish
from framework.runs.folder import Identity, RunFolder


@pytest.fixture
def add_run(tmp_path):
    def add(*overrides, loss=1.0, clip_coef=1.0, name="run", status="finished", reason=None):
        folder, config = RunFolder(tmp_path / str(len(list(tmp_path.iterdir())))), resolve(compose(overrides))
        with folder.claimed(Identity(name, choices=choices(config)), config):
            pass
        clip = {"clip/max_grad_norm": 2.0, "clip/max_norm": 3.0, "clip/clip_coef": clip_coef, "clip/zero_grad_flag": 0}
        folder.append_metrics({"step": 1, "train/loss": loss, "train/tokens": 9, "perf/tokens_per_second": 9, **clip})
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
    assert Comparison.of([tmp_path]).findings == [
        "optimizer.clip.ema_decay changed nothing: the losses are the same at every step, since no step was clipped."
    ]


def test_a_policy_without_effect_is_found_though_its_keys_differ(add_run, tmp_path):
    for name in "fixed", "zclip":
        add_run(f"optimizer/clip={name}", clip_coef=2.0)
    assert Comparison.of([tmp_path]).findings == [
        "optimizer/clip changed nothing: the losses are the same at every step."
    ]


def test_a_run_that_is_still_writing_is_unfinished(add_run, tmp_path):
    with (add_run(status=None).path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 2, "tra')
    assert Comparison.of([tmp_path]).rows == [["0", "run", "unfinished", "1", "-", "0", "0", "9"]]


def test_a_newer_format_is_refused(add_run, tmp_path):
    (add_run().path / "run.json").write_text('{"format": 2}')
    with pytest.raises(UserError, match="newer Horseshoe"):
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
    assert len(sources) == 3
    assert all(source.startswith("data:image/svg+xml;base64,") for source in sources)
    chart = ElementTree.fromstring(base64.b64decode(sources[0].split(",")[1]))
    assert f"0: path={nasty}" in chart.itertext()


def test_runs_that_differ_in_a_codec_or_in_keys_that_one_lacks_are_told_apart(train):
    cases = [], ["link/codec=bf16"], ["model=tiny_mtp"]
    comparison = Comparison.of([train(*case, "trainer.steps=1").path for case in cases])
    assert comparison.differences[:2] == ["link/codec", "model.architecture.mtp_num_layers"]
    assert [run.setting("link/codec") for run in comparison.runs] == ["none", "bf16", "none"]
