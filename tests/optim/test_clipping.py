import json
import math
from pathlib import Path

import numpy as np
import pytest

from framework import ClipPolicy
from framework.config.components import build
from framework.config.composition import compose, resolve

TRACE = json.loads((Path(__file__).parent / "sft_norms.json").read_text())
VECTORS = json.loads((Path(__file__).parent / "reference_vectors.json").read_text())
HEALTHY = TRACE["norms"]
CORRUPTED = {int(step): norm for step, norm in TRACE["corrupted_norms"].items()}
WARMUP = 8
POLICIES = {
    name: resolve(compose([f"optimizer/clip={name}"]))["optimizer"]["clip"]
    for name in ("adaptive", "reference", "fixed", "none", "zclip")
}


def policy(name, **settings):
    return build(ClipPolicy, POLICIES[name] | settings, "optimizer.clip")


def decide(name, norms, **settings):
    return list(map(policy(name, **settings).decide, norms))


def replaced(by_step):
    return [by_step.get(step, norm) for step, norm in enumerate(HEALTHY, start=1)]


def decision(info):
    return "dropped" if info.zero_grad_flag else "clipped" if info.clip_coef > 1 else "kept"


def statistics(info):
    return info.moving_avg_max_grad_norm, info.moving_avg_max_grad_norm_var, info.max_grad_norm_var


class TestAdaptive:
    def test_leaves_a_healthy_run_alone(self):
        decisions = list(map(decision, decide("adaptive", HEALTHY)))
        assert "dropped" not in decisions
        assert decisions[WARMUP:].count("clipped") <= 0.02 * len(decisions[WARMUP:])

    def test_catches_corrupted_steps_and_recovers(self):
        healthy = decide("adaptive", HEALTHY)
        corrupted = decide("adaptive", replaced(CORRUPTED))
        for step in CORRUPTED:
            assert decision(corrupted[step - 1]) != "kept"
            later = min(step + 10, len(HEALTHY)) - 1
            assert corrupted[later].max_norm == pytest.approx(healthy[later].max_norm, rel=0.15)

    @pytest.mark.parametrize("scale", [1e-3, 1e3])
    def test_is_scale_invariant(self, scale):
        norms = replaced(CORRUPTED | {3: 90.0})
        expected = list(map(decision, decide("adaptive", norms)))
        assert set(expected) == {"kept", "clipped", "dropped"}
        assert list(map(decision, decide("adaptive", [norm * scale for norm in norms]))) == expected

    def test_follows_norms_that_double_permanently(self):
        late = list(map(decision, decide("adaptive", HEALTHY[:59] + [2 * norm for norm in HEALTHY[59:]])))[90:]
        assert late.count("kept") >= 0.9 * len(late)

    @pytest.mark.parametrize("start", range(WARMUP, 110, 10))
    def test_takes_a_lasting_tenfold_rise_for_the_new_level(self, start):
        adaptive = policy("adaptive")
        decisions = [adaptive.decide(norm) for norm in HEALTHY[:start] + [10 * each for each in HEALTHY[start:][:20]]]
        assert adaptive.stop_reason() is None and 4 <= sum(each.zero_grad_flag for each in decisions) <= 8
        assert decisions[-1].moving_avg_max_grad_norm > 5 * decisions[start - 1].moving_avg_max_grad_norm

    def test_does_not_stop_for_drops_that_are_not_in_a_row(self):
        adaptive = policy("adaptive")
        for norm in HEALTHY[:20] + [500, 500, 500, 500, 5] * 3:
            adaptive.decide(norm)
            assert adaptive.stop_reason() is None

    @pytest.mark.parametrize("bad", [math.nan, math.inf, 0.0])
    def test_a_norm_without_information_leaves_the_statistics_alone(self, bad):
        expected = decide("adaptive", HEALTHY)
        for position in range(len(HEALTHY)):
            infos = decide("adaptive", [*HEALTHY[:position], bad, *HEALTHY[position:]])
            odd = infos.pop(position)
            assert (odd.zero_grad_flag, odd.nan_norm_flag, odd.extreme_error_flag) == (bad != 0,) * 3
            assert statistics(odd) == (statistics(expected[position - 1]) if position else (None,) * 3)
            assert infos == expected

    @pytest.mark.parametrize("spike", [25.0, 1e3, 1e12])
    @pytest.mark.parametrize("step", range(1, WARMUP + 1))
    def test_a_spike_during_warm_up_does_not_blind_it(self, step, spike):
        infos = decide("adaptive", replaced(CORRUPTED | {step: spike}))
        assert all(decision(infos[corrupted - 1]) != "kept" for corrupted in CORRUPTED)

    def test_the_decay_shows_from_the_second_step_after_warm_up(self):
        runs = [decide("adaptive", HEALTHY, ema_decay=decay) for decay in (0.9, 0.99, 0.999)]
        distinct = [len({info.max_norm for info in infos}) for infos in zip(*runs, strict=True)]
        assert distinct == [1] * (WARMUP + 1) + [3] * (len(HEALTHY) - WARMUP - 1)


@pytest.mark.parametrize("case", VECTORS["cases"], ids=lambda case: case["name"])
def test_reference_gives_the_numbers_of_the_original(case):
    infos = decide("reference", [step["max_grad_norm"] for step in case["steps"]], ema_decay=case["ema_decay"])
    for info, step in zip(infos, case["steps"], strict=True):
        found = vars(info) | {"norm_of_gradients_afterwards": info.max_grad_norm_after_clip}
        assert {name: float(found[name]) for name in step} == pytest.approx(step, rel=1e-5, abs=1e-6)


def test_reference_stops_a_healthy_run_and_points_to_adaptive():
    reference = policy("reference")
    assert [decision(reference.decide(norm)) for norm in HEALTHY[:2]] == ["kept", "dropped"]
    assert "over 5 " in reference.stop_reason()
    assert "optimizer/clip=adaptive" in reference.stop_reason()


def test_reference_calls_a_first_nan_extreme():
    reference = policy("reference")
    assert reference.decide(math.nan).extreme_error_flag
    assert "not finite" in reference.stop_reason()


@pytest.mark.parametrize("cap", [None, 1.0, 6.0])
def test_zclip_follows_the_published_rule(cap):
    norms = replaced(CORRUPTED | {25: 5.0})
    mean = np.mean(norms[:25])
    variance = np.var(norms[:25])
    expected = norms[:25]
    for norm in norms[25:]:
        z = (norm - mean) / variance**0.5
        expected.append(mean + variance**0.5 * 2.5**2 / z if z > 2.5 else norm)
        mean = 0.97 * mean + 0.03 * expected[-1]
        variance = 0.97 * variance + 0.03 * (expected[-1] - mean) ** 2
    infos = decide("zclip", norms, max_norm=cap)
    assert [info.max_grad_norm_after_clip for info in infos] == pytest.approx(np.minimum(expected, cap or math.inf))
    assert statistics(infos[-1])[:2] == pytest.approx((mean, variance))


@pytest.mark.parametrize("name", ["adaptive", "reference", "zclip"])
def test_a_decay_of_zero_is_fixed_clipping(name):
    infos = decide(name, [0.5, 8.0], ema_decay=0, max_norm=2.0)
    assert infos == decide("fixed", [0.5, 8.0], max_norm=2.0)
    assert [info.clip_coef for info in infos] == [1, 4]


def test_none_never_clips_and_logs_no_threshold():
    for decay in 0, 0.99:
        (info,) = decide("none", [1e9], ema_decay=decay)
        assert info.clip_coef == 1
        assert not {"clip/max_norm", "clip/moving_avg_max_grad_norm"} & info.metrics().keys()


@pytest.mark.parametrize("name", POLICIES)
def test_every_policy_drops_what_is_not_finite_and_shares_no_state(name):
    norms = [0.2, 0.3] * 15 + [math.inf, 0.0, 0.25]
    infos = decide(name, norms)
    assert [info.zero_grad_flag for info in infos] == [norm == math.inf for norm in norms]
    assert decide(name, norms) == infos
