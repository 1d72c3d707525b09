"""Prints a forecast, and the answers that follow from it."""

from collections.abc import Mapping, Sequence

from framework.config.components import build
from framework.data.workload import describe_sharing
from framework.layout.memory import USABLE_SHARE
from framework.objectives import Objective
from framework.planning.duration import Duration
from framework.planning.forecast import Forecast
from framework.planning.schedules import YOURS, better_schedule
from framework.reports.tables import amount, duration, placement_table
from framework.system.terminal import console, printable

_MIN_SAVING = 0.03
"""The share of a step that a faster part must save to count as the bottleneck."""


def say(heading: str, text: object) -> None:
    console().print(printable(f"{heading:<12}{text}"))


def show_layouts(layouts: Sequence[Forecast]) -> None:
    rows = [
        [duration(each.step_seconds), amount(max(each.fit.peak_bytes), "B"), " ".join(each.scenario.overrides)]
        for each in layouts
    ]
    # A table would break the overrides into lines, which could not be pasted.
    for row in [["step", "peak", "overrides"], *rows]:
        console().print(f"{row[0]:>9}  {row[1]:>8}  {row[2] or 'none: the layout that you gave'}")
    console().print("The plan below is for the first. Among equally fast layouts, it is the simplest.\n", style="dim")


def show_schedules(predicted: Forecast, others: Mapping[str, Forecast]) -> None:
    rows = [["step", "idle", "peak", "fits", "schedule"]]
    for name, each in {YOURS: predicted, **others}.items():
        figures = duration(each.step_seconds), f"{each.mean_idle_share:.0%}", amount(max(each.fit.peak_bytes), "B")
        rows.append([*figures, "yes" if each.fit.fits else "NO", name])
    console().print("\nOther schedules with the same sizes:")
    for row in rows:
        console().print(f"{row[0]:>9}  {row[1]:>4}  {row[2]:>8}  {row[3]:>4}  {row[4]}")
    console().print()
    if (best := better_schedule(predicted, others)) is None:
        say("Schedule", "none of these that fits is 2% faster than yours")
        return
    change = others[best].step_seconds / predicted.step_seconds - 1
    say("Schedule", f"{best} fits, and a step takes {abs(change):.0%} {'more' if change > 0 else 'less'} time")


def show_inputs(predicted: Forecast) -> None:
    scenario = predicted.scenario
    say("Model", scenario.model.name)
    names = [f"{device.name} with {amount(device.memory_bytes, 'B')}" for device in scenario.devices]
    first, others = ("at the edge", "in the cloud") if scenario.schedule.has_link else ("first", "after it")
    say("Devices", names[0] if len(set(names)) == 1 else f"{names[0]} {first}, {names[-1]} {others}")
    workload = scenario.corpus.workload
    microbatches = _counted(predicted.microbatches, "microbatch", "microbatches")
    if (replicas := scenario.placement.grid.replicas) > 1:
        microbatches += f" for each of {replicas} replicas"
    say(
        "Step",
        f"{scenario.settings.trainer.batch_size:,} samples of {workload.sample_tokens:,.0f} tokens, "
        f"{workload.supervised_share:.0%} of them supervised, in {microbatches}",
    )
    sharing = "none is assumed for --sample-tokens"
    if scenario.corpus.is_read:
        in_all = predicted.microbatches * replicas
        sharing = describe_sharing(scenario.settings, scenario.param_index, scenario.step(), in_all)
    say("Sharing", f"{sharing}\n")


def show_step(predicted: Forecast) -> None:
    scenario = predicted.scenario
    fit = predicted.fit
    ranks = range(len(scenario.devices))
    columns = {
        "state": [amount(estimate.state_bytes(), "B") for estimate in scenario.estimates],
        "peak": [amount(size, "B") for size in fit.peak_bytes],
        "fits": ["yes" if fit.has_room(rank) else "NO" for rank in ranks],
        "FLOP/s": [amount(device.flops, " ").strip() for device in scenario.devices],
        "idle": [f"{predicted.idle_share(rank):.0%}" for rank in ranks],
    }
    console().print(placement_table(scenario.placement, columns))
    console().print(
        "Memory is for one rank. State is the weights, their copies and gradients, and AdamW's moments.\n"
        f"The peak is for microbatches of {fit.tokens:,.0f} tokens, and samples up to {scenario.corpus.longest:,}.\n"
        "Memory, time and traffic are forecasts, not measurements.\n",
        style="dim",
    )
    say("Memory", f"{'fits' if fit.fits else 'DOES NOT FIT'}: {_memory_limit(predicted)}")
    speed = scenario.step_tokens / predicted.step_seconds
    say("Step time", f"{duration(predicted.step_seconds)}, or {speed:,.0f} tokens/s")
    if build(Objective, scenario.settings.objective, "objective").rollouts:
        say("Not counted", "sampling, which waits for a round trip of any link at each token, and its cache")
    sent = [predicted.sent_bytes(rank) for rank in ranks]
    if most := {kind: max(each.get(kind, 0) for each in sent) for each in sent for kind in each}:
        sizes = ", ".join(f"{kind} {amount(size, 'B')}" for kind, size in most.items())
        say("Traffic", f"{sizes} a step, the most that one rank sends")
    if scenario.schedule.has_link:
        unknown = "" if scenario.settings.link.mbit_per_s else ", in no time unless link.mbit_per_s is set"
        say("Link", f"{amount(predicted.link_bytes, 'B')} a step, both directions together{unknown}")


def _memory_limit(predicted: Forecast) -> str:
    scenario = predicted.scenario
    fit = predicted.fit
    rank = fit.fullest
    if fit.has_room(rank) and not fit.fits:
        frame = f"link.max_frame_mb={scenario.settings.link.max_frame_mb:g}"
        return f"a microbatch may have {fit.tokens:,.0f} tokens, and {frame} holds {fit.frame_tokens:,.0f}"
    who = f"the ranks on {scenario.devices[rank].name} need"
    if fit.needed_bytes[rank] == fit.peak_bytes[rank]:
        who = f"{scenario.placement.grid.label(scenario.placement.grid.blocks[rank].first)} needs"
    usable = f"{USABLE_SHARE:.0%} of the memory is {amount(fit.usable_bytes[rank], 'B')}"
    return f"{who} {amount(fit.needed_bytes[rank], 'B')}, and {usable}"


def show_duration(run: Duration | None) -> None:
    if run is None:
        say("Run time", "unknown: give --samples, or trainer.steps")
        return
    parts = {_counted(run.steps, "step", "steps"): run.training, "evaluation": run.evaluation}
    parts |= {"the reference model": run.reference, "the cloud's weights to come back": run.export}
    each = [f"{duration(seconds)} for {what}" for what, seconds in parts.items() if seconds]
    say("Run time", f"{duration(run.seconds)}: {', '.join(each)}" if len(each) > 1 else "".join(each) or "0 s")


def show_bound(savings: Mapping[str, float]) -> None:
    (part, saved), *others = savings.items()
    rest = ", ".join(f"{other} {share:.0%}" for other, share in others if share >= 0.01)
    if saved < _MIN_SAVING:
        say("Bound by", f"several parts at once: none saves {_MIN_SAVING:.0%} of a step at twice its speed")
    else:
        say("Bound by", f"{part}: twice the speed would save {saved:.0%} of a step" + (f" ({rest})" if rest else ""))


def _counted(count: int, singular: str, plural: str) -> str:
    return f"{count:,} {singular if count == 1 else plural}"
