"""Connects the roots of the two sites, and checks that their settings are compatible."""

import json
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from framework.config.settings import Component, CountOrZero, DType, ParameterGroup, Peft, flatten
from framework.errors import Dismissed, Interrupted, Reconfigured, Refused, Reshaped
from framework.link.addresses import Access, read_access
from framework.link.client import LinkClient
from framework.link.frames import validated
from framework.link.gateway import Gateway
from framework.link.handshake import greet
from framework.link.server import LinkServer
from framework.link.turns import Turns
from framework.link.wire import Wire
from framework.protocol.job import InterruptionCheck, RankJob
from framework.system.terminal import console, printable
from framework.system.versions import versions

_LINE = "line.json"
_HINT_AFTER_S = 30.0
_HINT = "If the cloud is up, run `horseshoe doctor` with the same link settings to check the connection."


@dataclass(frozen=True)
class EdgeChoices:
    """The settings that a separately started cloud takes from its edge. Its command fixes the model and the devices."""

    seed: CountOrZero | None
    """The cloud is told it only if it draws random numbers."""
    peft: Peft
    layers: list[CountOrZero]
    optimizer: Component
    groups: list[ParameterGroup]
    precision: Literal["auto", "fp32", "bf16", "fp16", "fp8"]
    param_dtype: DType
    codec: Component


def precisions_fit(one: object, other: object) -> bool:
    """Only the loss scale and the hidden states concern both sites."""
    return one == other or ("auto" in (one, other) and "fp16" not in (one, other))


def meet_separate_site(
    gateway: Gateway, job: RankJob, folder: Path, interruption: InterruptionCheck, on_hello: Callable[[bool], None]
) -> None:
    """Opens the link to a site that has a command of its own, and checks that the two are compatible."""
    access = read_access(job.settings.link)
    gateway.wire.report = console().print
    turns = None
    if job.settings.link.site == "edge":
        _dial(gateway.wire, access, job, interruption)
    else:
        turns = Turns(folder / _LINE) if job.settings.link.stay else None
        gateway.edge_name = _listen(gateway.wire, access, turns, interruption)
    console().print(printable(f"Connected to the {gateway.peer} {gateway.edge_name}".strip() + "."))
    try:
        check_compatibility(gateway, job, on_hello)
    except (Reconfigured, Reshaped):
        if turns:
            turns.put_first(gateway.edge_name)
        raise


def _listen(wire: Wire, access: Access, turns: Turns | None, interruption: InterruptionCheck) -> str:
    """Waits for an edge without a limit, and returns its name."""
    server = LinkServer(wire, access, versions(), turns)
    console().print(printable(f"Waiting for an edge on {access.address}, with mutual TLS."))
    while not _is_up(wire, interruption):
        pass
    if turns:
        turns.leave(server.edge_name)
    threading.Thread(target=server.watch, name="link-watcher", daemon=True).start()
    return server.edge_name


def _dial(wire: Wire, access: Access, job: RankJob, interruption: InterruptionCheck) -> None:
    """Tries for `trainer.timeout_s`, or for as long as the cloud keeps this edge in line."""
    say = console().print
    client = LinkClient(wire, access, job.session, run_id=job.run_id)
    route = f" through the proxy at {access.proxy_address}" if access.proxy else ""
    say(printable(f"Waiting for the cloud at {access.address}{route}, with mutual TLS."))
    place = ""
    has_hinted = False
    while not _is_up(wire, interruption):
        if client.place != place:
            place = client.place
            say(f"The cloud is busy. This edge is number {place} in line.")
        silent_s = time.monotonic() - client.answered_at
        if silent_s > _HINT_AFTER_S and not has_hinted:
            say(printable(f"No answer yet ({client.last_error}). {_HINT}"))
            has_hinted = True
        if silent_s > wire.timeout_s:
            raise Refused(
                f"The cloud at {access.address} did not answer within trainer.timeout_s={wire.timeout_s:g} "
                f"({client.last_error}). {_HINT}"
            )


def _is_up(wire: Wire, interruption: InterruptionCheck) -> bool:
    if wire.wait_until_up(0.2):
        return True
    if stop := interruption():
        raise Interrupted(stop.reason)
    return False


def check_compatibility(gateway: Gateway, job: RankJob, on_hello: Callable[[bool], None]) -> None:
    """Raises unless the sites agree. `on_hello` is told whether the other site will reconnect after this job."""
    on_hello(False)
    ours = json.loads(json.dumps(_terms(job)))  # as the other site gets them, with lists for tuples
    replicas = job.placement.grid.replicas
    noise = job.settings.link.noise
    is_edge = job.settings.link.site == "edge"
    choices = json.dumps(asdict(_choices(job))) if is_edge else job.edge_choices
    theirs = greet(gateway, {**ours, "replicas": replicas, "more": job.more_jobs, "noise": noise, "choices": choices})
    if theirs.get("goodbye") is True:
        gateway.close()
        raise Dismissed("The edge has no more jobs.")
    their_replicas, more, their_noise = (theirs.pop(key, None) for key in ("replicas", "more", "noise"))
    their_choices = validated(str, theirs.pop("choices", ""), "What the other site has chosen")
    reshaped = job.settings.parallelism.elastic and their_replicas != replicas
    on_hello(more is True or reshaped)
    if reshaped:  # The edge will come back with the cloud's sizes.
        theirs |= {key: ours[key] for key in ("parallelism.dp", "parallelism.edge_dp")}
    clouds_noise = noise if gateway.peer == "edge" else their_noise
    if clouds_noise:  # Only the edge adds noise, so a level that only the cloud has would do nothing.
        ours["link.noise"] = noise
        theirs["link.noise"] = their_noise
    if precisions_fit(ours["precision"], theirs.get("precision")):
        theirs["precision"] = ours["precision"]
    different = [key for key in ours | theirs if theirs.get(key) != ours.get(key)]
    chosen, followed = (choices, their_choices) if is_edge else (their_choices, choices)
    if chosen != followed and (different or followed):  # No job may run with what an earlier edge has chosen.
        gateway.close()
        raise Reconfigured(chosen)
    if different:
        gateway.close()  # so that the other site gets our terms, and can report the same
        details = (f"{key:.80} is {ours.get(key)} here and {theirs.get(key)!s:.80} there" for key in different[:6])
        raise Refused(f"The edge and the cloud disagree: {'; '.join(details)}.")
    if reshaped:
        gateway.close()
        raise Reshaped(validated(int, their_replicas, "The number of replicas"))


def _choices(job: RankJob) -> EdgeChoices:
    settings = job.settings
    uses_seed = job.weight_files is None or job.source.architecture.has_dropout or job.source.param_index.has_adapters
    precision: Any = settings.precision.name
    return EdgeChoices(
        settings.seed if uses_seed else None,
        settings.peft,
        list(job.placement.layers),
        {key: value for key, value in settings.optimizer.algorithm.items() if key != "lr"},
        settings.optimizer.groups,
        precision,
        settings.precision.param_dtype,
        settings.link.codec,
    )


def _terms(job: RankJob) -> dict[str, Any]:
    """What the sites must agree on. The edge sends the learning rate, the clipping and the order with each step."""
    architecture = job.source.architecture
    choices = asdict(_choices(job))
    sizes = "pp", "tp", "edge_tp", "elastic", "dp", "edge_dp", "cp", "edge_cp", "ep"
    return flatten(
        {
            "model": {**architecture.to_dict(), "weights": job.weights_fingerprint},
            **({"transformers": version("transformers")} if architecture.transformers else {}),
            "model.new_tokens": len(job.source.adaptation.token_ids),
            **{key: choices[key] for key in ("peft", "seed", "optimizer", "precision")},
            "parallelism": {key: getattr(job.settings.parallelism, key) for key in sizes},
            "parallelism.layers": choices["layers"],
            "optimizer.groups": choices["groups"],
            "precision.param_dtype": choices["param_dtype"],
            "link.codec": choices["codec"],
        }
    )
