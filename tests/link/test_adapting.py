"""A run measures its link, and adapts its order and its codec."""

import re

import pytest

from framework import Callback, Codec
from framework.config.components import build
from framework.config.composition import compose, read_settings, resolve
from framework.link.codecs import Auto, choose_codec
from tests.plugins import callback

LDT = "parallelism=ldt", "model.architecture.num_layers=3"


class SlowDown(Callback):
    """Gives the edge's end of the link a long delay after the second step, and logs the delay of each plan."""

    def after_step(self, trainer):
        ((costs, _),) = trainer.training_step.planner._orders.values()
        trainer.metrics["planned_delay_s"] = costs.link_delay
        if trainer.step == 2:
            trainer.training_step.engine._gateway.wire._delay = 0.6


def test_the_delay_and_the_rate_are_logged(train):
    """A busy machine adds to the delay, so only its lower bound is sure. test_link.py checks the meter's arithmetic."""
    last = train(*LDT, "link.delay_ms=100", "link.mbit_per_s=4", "trainer.steps=4").metrics()[-1]
    assert last["perf/link_delay_ms"] >= 100 and last["perf/link_mbit_per_s"] > 0


def test_the_order_is_planned_anew_when_the_link_changes(train):
    slowing = "+callbacks.slow._target_=tests.link.test_adapting.SlowDown"
    rows = train(*LDT, "parallelism.microbatches=8", "trainer.steps=5", slowing).metrics()
    assert rows[-1]["planned_delay_s"] >= 0.3 and rows[-1]["planned_delay_s"] != rows[1]["planned_delay_s"]


@pytest.mark.parametrize(("tflops", "expected"), [(2e-5, "none"), (1e3, "int4")])
def test_auto_trains_as_the_codec_that_it_names_and_keeps_it_on_a_resume(train, capfd, tflops, expected):
    common = *LDT, "trainer.steps=3", "callbacks=[checkpoint]", "trainer.resume=auto"
    auto = *common, "link/codec=auto", "link.mbit_per_s=20"
    run = train(*auto, f"trainer.peak_tflops={tflops}", *callback("StopAt", step=1))
    train(*auto, f"trainer.peak_tflops={2e-2 / tflops}", folder=run)
    assert re.findall(r"^Codec +(\w+), (\w+)", capfd.readouterr().out, re.M) == [(expected, "for"), (expected, "as")]
    named = train(*common, f"link/codec={expected}")
    assert [row["train/loss"] for row in run.metrics()] == [row["train/loss"] for row in named.metrics()]


def test_auto_takes_the_most_exact_codec_that_the_link_hides():
    """A token of width 64 has 256, 128, 66 or 36 bytes, and crosses twice each way at a byte a second."""
    settings = read_settings(resolve(compose(["link/codec=auto"])))
    chosen = [choose_codec(settings, 64, 1.0, seconds) for seconds in (512, 511, 256, 255, 132, 131, 1)]
    assert chosen == ["none", "bf16", "bf16", "int8", "int8", "int4", "int4"]
    for name, codec in Auto.OPTIONS.items():
        assert vars(build(Codec, resolve(compose([f"link/codec={name}"]))["link"]["codec"], "")) == vars(codec)
