"""Replays clipping policies on the norms that a run has logged, and shows what each would have clipped."""

import argparse
import itertools
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from framework.cli.overrides import parser_with_overrides, picture
from framework.config.components import build
from framework.config.composition import compose, explain, resolve
from framework.config.references import from_environment
from framework.config.settings import Component
from framework.errors import UserError
from framework.optim import clipping
from framework.reports.outputs import write_output
from framework.reports.replay import Replay, replay
from framework.reports.tables import table
from framework.runs.folder import RunFolder
from framework.runs.metrics import was_capped, was_caught, was_dropped
from framework.runs.tensor_log import TensorLog
from framework.system.terminal import console, printable, short_path

_GROUP = "optimizer/clip"
_PREFIX = "optimizer.clip."
_CAVEAT = "A replay ignores the policies' effect on training: each would have changed the norms that came after it."
_MAX_LISTED = 8


def main(arguments: Sequence[str]) -> int:
    first = argparse.ArgumentParser(add_help=False)
    first.add_argument("run", type=Path, metavar="RUN", help="a run folder")
    parser = parser_with_overrides("replay", __doc__, first)
    parser.add_argument("--to", type=picture, metavar="FILE", help="the picture; default: replay.png in RUN")
    options = parser.parse_intermixed_args(arguments)
    folder = RunFolder(options.run)
    metrics = [row for row in folder.metrics() if "clip/max_grad_norm" in row] if folder.has_run else []
    if not metrics:
        raise UserError(f"{options.run} is no run folder, or its run has taken no step.")

    own = from_environment(folder.config(), "optimizer")["optimizer"]["clip"]
    tensor_steps = TensorLog(folder.path).read()
    replays = {}
    for label, component in _policies(own, options.overrides, options.config_dir):
        policy = build(clipping.ClipPolicy, component, "optimizer.clip")
        logged = own.get("norm_type", policy.norm_type)
        if policy.norm_type != float(logged):
            raise UserError(f"{label} needs norm_type={policy.norm_type:g}, but the run logged norm_type={logged}.")
        if policy.wants_tensor_norms and any(row["step"] not in tensor_steps for row in metrics):
            raise UserError(
                f"{label} needs each tensor's norm, which a run logs only if its own policy does. Replay a run of "
                "optimizer/clip=tensorwise."
            )
        replays[label] = replay(policy, metrics, tensor_steps)

    header = ["policy", "capped", "caught", "dropped", "tensors clipped", "stops at", "steps caught or dropped"]
    console().print(table(header, [[label, *_counts(each)] for label, each in replays.items()]), "", _CAVEAT, sep="\n")

    from framework.reports.clipping_charts import replay_chart

    file = options.to or folder.path / "replay.png"
    write_output(file, replay_chart(replays, _CAVEAT, file.suffix[1:]))
    console().print(printable(f"Picture     {short_path(file.resolve())}"))
    return 0


def _policies(own: Component, overrides: Sequence[str], config_dir: str | None) -> Iterator[tuple[str, Component]]:
    """Yields each combination of the overrides' values, applied to the option that they name or else to `own`."""
    for combination in itertools.product(*map(_values, overrides)):
        chosen = dict(combination)
        label = " ".join(f"{key.removeprefix(_PREFIX)}={value}" for key, value in combination) or "the run's own"
        base = own
        if _GROUP in chosen:
            base = resolve(compose([f"{_GROUP}={chosen.pop(_GROUP)}"], config_dir))["optimizer"]["clip"]
        settings = {key.removeprefix(_PREFIX): value for key, value in chosen.items()}
        if base is own and "_target_" not in settings and own["_target_"].rpartition(".")[0] != clipping.__name__:
            raise UserError(  # A run folder never makes us run code.
                f"The run's policy is {own['_target_']}. To run that code, name it: {_GROUP}=NAME with --config-dir, "
                f"or {_PREFIX}_target_=NAME."
            )
        yield f"{base['_target_'].rpartition('.')[2]}: {label}" if base is own else label, base | settings


def _values(text: str) -> list[tuple[str, Any]]:
    try:
        override = OverridesParser.create().parse_override(text)
    except HydraException as error:
        raise explain(error) from None
    key = override.key_or_group
    if (key != _GROUP and not key.startswith(_PREFIX)) or override.is_interval_sweep() or override.is_delete():
        raise UserError(f"{text} cannot be replayed. Give values of {_GROUP}, or of keys in {_PREFIX[:-1]}.")
    values = override.sweep_iterator() if override.is_sweep_override() else [override.value()]
    return [(key, value) for value in values]


def _counts(played: Replay) -> list[str]:
    rows = played.metrics
    hit = [str(row["step"]) for row in rows if was_caught(row, played.cap) or was_dropped(row)]
    counts = [sum(was(row, played.cap) for row in rows) for was in (was_capped, was_caught)]
    counts.append(sum(map(was_dropped, rows)))
    listed = ", ".join(hit if len(hit) <= _MAX_LISTED else [*hit[:_MAX_LISTED], "..."])
    tensors = [name in step.clip_coefs for step in played.tensor_steps.values() for name in step.norms]
    return [
        *(f"{count} ({count / max(1, len(rows)):.0%})" for count in counts),
        f"{statistics.fmean(tensors):.1%}" if tensors else "-",
        str(played.stopped_at or "-"),
        listed or "-",
    ]
