"""Connects the roots of the two sites, and checks that their settings are compatible."""

import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from framework.config.settings import flatten
from framework.errors import Dismissed, Interrupted, Refused, Reshaped
from framework.link.addresses import read_access
from framework.link.client import LinkClient
from framework.link.frames import validated
from framework.link.gateway import Gateway
from framework.link.handshake import compare, greet
from framework.link.server import LinkServer
from framework.protocol.job import InterruptionCheck, RankJob
from framework.system.terminal import console, printable
from framework.system.versions import versions

_HINT_S, _HINT = 30.0, "If the cloud is up, `horseshoe doctor` with the same link settings finds what is in the way."


def connect_separate_sites(gateway: Gateway, job: RankJob, interruption: InterruptionCheck) -> None:
    """Opens the link. The cloud listens for as long as it takes, and the edge dials for `trainer.timeout_s`."""
    wire, access, say = gateway.wire, read_access(job.settings.link), console().print
    wire.report = say
    if job.settings.link.site == "cloud":
        LinkServer(wire, access, versions())
        dialer, waiting = None, f"Waiting for an edge on {access.address}"
    else:
        dialer = LinkClient(wire, access, job.session, run_id=job.run_id)
        waiting = f"Waiting for the cloud at {access.address}"
        waiting += f" through the proxy at {access.proxy_address}" * bool(access.proxy)
    say(printable(f"{waiting}, with mutual TLS."))
    deadline, hint_at = time.monotonic() + wire.timeout_s, time.monotonic() + _HINT_S
    while not wire.wait_until_up(0.2):
        if stop := interruption():
            raise Interrupted(stop.reason)
        if dialer and time.monotonic() > hint_at:
            say(printable(f"No answer yet ({dialer.last_error}). {_HINT}"))
            hint_at = deadline + 1
        if dialer and time.monotonic() > deadline:
            raise Refused(
                f"The cloud at {access.address} did not answer within trainer.timeout_s={wire.timeout_s:g} "
                f"({dialer.last_error}). {_HINT}"
            )
    say(f"The {gateway.peer} is here.")


def check_compatibility(gateway: Gateway, job: RankJob, on_hello: Callable[[bool], None]) -> None:
    """Raises unless the sites agree. `on_hello` learns whether the other site means to come back after this job."""
    on_hello(False)
    ours, grid, noise = _terms(job), job.placement.grid, job.settings.link.noise
    theirs = greet(gateway, {**ours, "replicas": grid.replicas, "more": job.more_jobs, "noise": noise})
    if theirs.get("goodbye") is True:
        gateway.close()
        raise Dismissed("The edge has no more jobs.")
    replicas, more, their_noise = (theirs.pop(key, None) for key in ("replicas", "more", "noise"))
    reshaped = job.settings.parallelism.elastic and replicas != grid.replicas
    on_hello(more is True or reshaped)
    if reshaped:  # The edge will come back with the cloud's sizes.
        theirs |= {key: ours[key] for key in ("parallelism.dp", "parallelism.edge_dp")}
    clouds_noise = noise if gateway.peer == "edge" else their_noise
    if clouds_noise:  # Only the edge adds any. A cloud that was given a level all the same must have the edge's.
        ours["link.noise"], theirs["link.noise"] = noise, their_noise
    precisions = [ours["precision"], theirs.get("precision")]
    if "auto" in precisions and "fp16" not in precisions:  # Only the loss scale and the hidden states concern both.
        theirs["precision"] = ours["precision"]
    compare(gateway, ours, theirs)
    if reshaped:
        gateway.close()
        raise Reshaped(validated(int, replicas, "The number of replicas"))


def _terms(job: RankJob) -> dict[str, Any]:
    """What the sites must agree on. The edge sends the learning rate, the clipping and the order with each step."""
    settings, architecture = job.settings, job.source.architecture
    sizes = "pp", "tp", "edge_tp", "elastic", "dp", "edge_dp", "cp", "edge_cp", "ep"
    dropout = architecture.hidden_dropout or architecture.attention_dropout or architecture.embedding_dropout
    draws = job.weight_files is None or dropout or job.source.param_index.is_frozen
    return flatten(
        {
            "model": {**asdict(architecture), "weights": job.weights_fingerprint},
            "model.new_tokens": len(job.source.adaptation.token_ids),
            "peft": asdict(settings.peft),
            "seed": settings.seed if draws else None,
            "parallelism": {key: getattr(settings.parallelism, key) for key in sizes}
            | {"layers": job.placement.layers},
            "optimizer": {key: value for key, value in settings.optimizer.algorithm.items() if key != "lr"},
            "optimizer.groups": list(map(asdict, settings.optimizer.groups)),
            "precision": settings.precision.name,
            "precision.param_dtype": settings.precision.param_dtype,
            "link": {"codec": settings.link.codec},
        }
    )
