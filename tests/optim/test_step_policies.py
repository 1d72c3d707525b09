"""The policies that see more than the norm, or keep its history, on numbers worked out from their definitions."""

import json
import math

import numpy as np
import pytest

from framework import AdaptiveGradClipInfo, ClipPolicy, StepSummary, UserError
from framework.config.components import build
from framework.config.composition import compose, resolve
from framework.optim.clipping.decisions import checked_decision, decision_metrics


def policy(name, **settings):
    return build(ClipPolicy, resolve(compose([f"optimizer/clip={name}"]))["optimizer"]["clip"] | settings, "clip")


def step(loss=1.0, **norms):
    return StepSummary(math.hypot(*norms.values()), loss, norms)


@pytest.mark.parametrize(("optimizer", "threshold"), [("AdamW", 1.04), ("Muon", 1.04), ("SGD", 2)])
def test_tensors_are_clipped_hard_only_under_an_optimizer_that_makes_up_for_it(optimizer, threshold):
    config = resolve(compose([f"optimizer._target_=torch.optim.{optimizer}"]))
    assert config["optimizer"]["clip"]["relative_threshold"] == threshold


def test_adagc_by_hand():
    adagc = policy("adagc", warmup_steps=2, ema_decay=0.5)
    assert adagc.decide_step(step(a=3, b=4)).clip_coef == 5  # The means are 0.6 and 0.8,
    assert adagc.decide_step(step(a=0.8, b=0.5)).clip_coef == 1  # and then 0.6 and 0.5.
    third = adagc.decide_step(step(a=1.248, b=0.3))
    assert (third.clip_coef, third.tensor_clip_coefs) == (1, {"a": pytest.approx(1.248 / (1.04 * 0.6))})
    last = step(a=0.612 * 1.04 * 3, b=0.4 * 1.04 * 4)  # The means are (0.6 + 0.624) / 2 and (0.5 + 0.3) / 2.
    fourth = adagc.decide_step(last)
    assert fourth.tensor_clip_coefs == pytest.approx({"a": 3, "b": 4})
    metrics = decision_metrics(fourth, last, 2)
    after = 1.04 * math.hypot(0.612, 0.4)
    assert metrics["clip/max_grad_norm_after_clip"] == pytest.approx(after)
    assert (metrics["clip/clip_coef"], metrics["clip/clipped_tensors"]) == (pytest.approx(last.norm / after), 2)


def test_adagc_does_not_freeze_a_tensor_whose_gradient_was_zero():
    adagc = policy("adagc", warmup_steps=2)
    for each in step(a=0, b=0.5, idle=0), step(a=0.2, b=0.5, idle=0), step(a=math.nan, b=9, idle=0):
        adagc.decide_step(each)
    assert adagc.decide_step(step(a=0.2, b=0.5, idle=0.3)).tensor_clip_coefs == {}
    assert adagc.decide_step(step(a=0.2, b=0.5, idle=0.624)).tensor_clip_coefs == {"idle": pytest.approx(2)}


def test_adagc_without_a_decay_is_fixed_and_asks_for_nothing():
    adagc = policy("adagc", ema_decay=0)
    assert (adagc.wants_tensor_norms, adagc.decide(4.0).clip_coef) == (False, 4)


def test_tensorwise_by_hand():
    tensorwise = policy("tensorwise", warmup_steps=2, ema_decay=0.5, relative_threshold=2)
    assert tensorwise.decide_step(step(a=3, b=4)).clip_coef == 5  # The means are 0.6 and 0.8,
    assert tensorwise.decide_step(step(a=1.4, b=4.8)).clip_coef == pytest.approx(5)  # and then 0.28 and 0.8.
    third = tensorwise.decide_step(step(a=4, b=3))  # Of 0.8 and 0.6, only a is over twice its mean.
    assert (third.clip_coef, third.tensor_clip_coefs) == (5, {"a": pytest.approx(0.8 / 0.56)})
    assert third.moving_avg_max_grad_norm == pytest.approx(5)
    assert tensorwise.decide_step(step(a=1, b=0)).tensor_clip_coefs == {"a": pytest.approx(1 / (0.28 + 0.56))}


def test_tensorwise_lets_a_gradient_grow_that_began_at_zero():
    first = policy("tensorwise", warmup_steps=2)
    resumed = policy("tensorwise", warmup_steps=2)
    for each in step(a=math.nan, b=0), step(a=0, b=0.1), step(a=0.001, b=0.1):
        first.decide_step(each)
    resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert resumed.decide_step(step(a=0.05, b=0.05)).tensor_clip_coefs == {}


def test_tensorwise_spares_adapters():
    tensorwise = policy("tensorwise", warmup_steps=1)
    names = ("up_proj.lora_B.weight", "norm.weight")
    tensorwise.decide_step(step(**dict.fromkeys(names, 0.1)))
    assert list(tensorwise.decide_step(step(**dict.fromkeys(names, 0.12))).tensor_clip_coefs) == ["norm.weight"]


def test_tensorwise_clips_small_norms_at_the_adaptive_threshold():
    tensorwise = policy("tensorwise")
    for _ in range(8):
        tensorwise.decide_step(step(a=0.01))
    assert tensorwise.decide_step(step(a=0.026)).clip_coef == pytest.approx(2)  # Sigma is at its floor of 0.001.


def test_the_default_drops_and_stops_exactly_where_fixed_does():
    random = np.random.default_rng(2)
    default = policy("default")
    fixed = policy("fixed")
    norms = [0.0, 1, 1, 1, 1, 1, 1, 1, 1, *[1e9] * 20, *random.choice([0, 1e-30, 1, 1e30, math.inf, math.nan], 500)]
    stops = []
    for norm in [*norms, *[math.nan] * 5]:
        ours, theirs = (each.decide_step(step(a=norm)) for each in (default, fixed))
        assert (ours.zero_grad_flag, default.stop_reason()) == (theirs.zero_grad_flag, fixed.stop_reason())
        stops.append(default.stop_reason())
    assert stops[-1]


def test_the_default_is_tensorwise():
    assert policy("default") == policy("tensorwise")


@pytest.mark.parametrize("of", ["loss", "norm"])
def test_skip_step_drops_what_is_six_sigma_over_the_last_128_once_64_are_known(of):
    def is_dropped(history, value):
        skipping = policy("skip_step")
        steps = [StepSummary(**{"norm": 1.0, "loss": 1.0, of: each}) for each in (*history, value)]
        return [skipping.decide_step(each) for each in steps][-1].zero_grad_flag

    limit = {count: 2 + 6 * math.sqrt(count / (count - 1)) for count in (64, 128)}  # of ones and threes
    assert not is_dropped(([1, 3] * 32)[1:], 1000)
    assert [is_dropped([1, 3] * 32, limit[64] + more) for more in (-0.01, 0.01)] == [False, True]
    assert [is_dropped([500] + [1, 3] * 64, limit[128] + more) for more in (-0.01, 0.01)] == [False, True]


def test_skip_step_accepts_a_lasting_rise_before_its_patience_ends():
    skipping = policy("skip_step")
    dropped = []
    for norm in [1, 3] * 64 + [1000] * 20:
        dropped.append(skipping.decide_step(StepSummary(norm, 1.0)).zero_grad_flag)
        assert skipping.stop_reason() is None
    assert dropped[128:] == [True] * 4 + [False] * 16  # k of 128 outliers lie sqrt((128 - k) / k) sigma out.


@pytest.mark.parametrize("percentile", [0, 10, 62.5, 100])
def test_autoclip_clips_at_numpys_percentile(percentile):
    norms = np.random.default_rng(0).lognormal(size=40)
    autoclip = policy("autoclip", percentile=percentile)
    assert autoclip.decide(math.nan).zero_grad_flag
    expected = [np.percentile(norms[: count + 1], percentile) for count in range(40)]
    assert [autoclip.decide(norm).max_norm for norm in norms] == pytest.approx(expected)


@pytest.mark.parametrize("name", ["adagc", "skip_step", "autoclip", "tensorwise"])
def test_the_state_goes_through_json(name):
    steps = [step(loss, a=a, b=b) for loss, a, b in np.random.default_rng(1).lognormal(sigma=2, size=(160, 3)).tolist()]
    whole = policy(name)
    resumed = policy(name)
    for each in steps[:70]:
        whole.decide_step(each)
    resumed.load_state_dict(json.loads(json.dumps(whole.state_dict())))
    expected = list(map(whole.decide_step, steps[70:]))
    assert list(map(resumed.decide_step, steps[70:])) == expected != list(map(policy(name).decide_step, steps[70:]))


@pytest.mark.parametrize("clip_coefs", [{"c": 2.0}, {"a": 0.0}, {"a": math.nan}])
def test_a_divisor_that_cannot_be_applied_is_named(clip_coefs):
    class Wrong(ClipPolicy):
        def decide(self, norm):
            return AdaptiveGradClipInfo(norm, tensor_clip_coefs=clip_coefs)

    with pytest.raises(UserError, match="Wrong .* {} .* {}".format(*dict(clip_coefs).popitem())):
        checked_decision(Wrong(), step(a=1))


@pytest.mark.parametrize("patience", [1, 5])
@pytest.mark.parametrize("name", ["tensorwise", "adaptive", "adagc", "autoclip", "skip_step", "zclip", "fixed", "none"])
def test_no_rule_stops_a_run_whose_norms_are_finite(name, patience):
    rule = policy(name, patience=patience)
    for norm in [1.0, 1.1] * 50 + [100.0 * 3**n for n in range(12)] + [1e4, 1.1e4] * 20:
        decision = rule.decide_step(StepSummary(norm, 1.0))
        assert rule.stop_reason() is None
    assert not decision.zero_grad_flag
