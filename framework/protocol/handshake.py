"""Connects the roots of the two sites, and checks that their settings are compatible."""

import json
import time
from collections.abc import Callable
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from framework.config.settings import flatten
from framework.errors import Dismissed, Interrupted, Refused, Reshaped
from framework.link.addresses import read_access
from framework.link.client import LinkClient
from framework.link.frames import validated
from framework.link.gateway import Gateway
from framework.link.handshake import greet
from framework.link.server import LinkServer
from framework.protocol.job import InterruptionCheck, RankJob
from framework.system.terminal import console, printable
from framework.system.versions import versions

_HINT_AFTER_S = 30.0
_HINT = "If the cloud is up, run `horseshoe doctor` with the same link settings to check the connection."


def connect_separate_sites(gateway: Gateway, job: RankJob, interruption: InterruptionCheck) -> None:
    """Opens the link. The cloud waits without a limit, and the edge tries for `trainer.timeout_s`."""
    wire = gateway.wire
    access = read_access(job.settings.link)
    say = console().print
    wire.report = say
    client = None
    if job.settings.link.site == "cloud":
        LinkServer(wire, access, versions())
        say(printable(f"Waiting for an edge on {access.address}, with mutual TLS."))
    else:
        client = LinkClient(wire, access, job.session, run_id=job.run_id)
        route = f" through the proxy at {access.proxy_address}" if access.proxy else ""
        say(printable(f"Waiting for the cloud at {access.address}{route}, with mutual TLS."))
    started = time.monotonic()
    has_hinted = False
    while not wire.wait_until_up(0.2):
        if stop := interruption():
            raise Interrupted(stop.reason)
        if client and time.monotonic() - started > _HINT_AFTER_S and not has_hinted:
            say(printable(f"No answer yet ({client.last_error}). {_HINT}"))
            has_hinted = True
        if client and time.monotonic() - started > wire.timeout_s:
            raise Refused(
                f"The cloud at {access.address} did not answer within trainer.timeout_s={wire.timeout_s:g} "
                f"({client.last_error}). {_HINT}"
            )
    say(f"Connected to the {gateway.peer}.")


def check_compatibility(gateway: Gateway, job: RankJob, on_hello: Callable[[bool], None]) -> None:
    """Raises unless the sites agree. `on_hello` is told whether the other site will reconnect after this job."""
    on_hello(False)
    ours = json.loads(json.dumps(_terms(job)))  # as the other site gets them, with lists for tuples
    replicas = job.placement.grid.replicas
    noise = job.settings.link.noise
    theirs = greet(gateway, {**ours, "replicas": replicas, "more": job.more_jobs, "noise": noise})
    if theirs.get("goodbye") is True:
        gateway.close()
        raise Dismissed("The edge has no more jobs.")
    their_replicas, more, their_noise = (theirs.pop(key, None) for key in ("replicas", "more", "noise"))
    reshaped = job.settings.parallelism.elastic and their_replicas != replicas
    on_hello(more is True or reshaped)
    if reshaped:  # The edge will come back with the cloud's sizes.
        theirs |= {key: ours[key] for key in ("parallelism.dp", "parallelism.edge_dp")}
    clouds_noise = noise if gateway.peer == "edge" else their_noise
    if clouds_noise:  # Only the edge adds noise, so a level that only the cloud has would do nothing.
        ours["link.noise"] = noise
        theirs["link.noise"] = their_noise
    precisions = [ours["precision"], theirs.get("precision")]
    if "auto" in precisions and "fp16" not in precisions:  # Only the loss scale and the hidden states concern both.
        theirs["precision"] = ours["precision"]
    if different := [key for key in ours | theirs if theirs.get(key) != ours.get(key)]:
        gateway.close()  # so that the other site gets our terms, and can report the same
        details = (f"{key:.80} is {ours.get(key)} here and {theirs.get(key)!s:.80} there" for key in different[:6])
        raise Refused(f"The edge and the cloud disagree: {'; '.join(details)}.")
    if reshaped:
        gateway.close()
        raise Reshaped(validated(int, their_replicas, "The number of replicas"))


def _terms(job: RankJob) -> dict[str, Any]:
    """What the sites must agree on. The edge sends the learning rate, the clipping and the order with each step."""
    settings = job.settings
    architecture = job.source.architecture
    sizes = "pp", "tp", "edge_tp", "elastic", "dp", "edge_dp", "cp", "edge_cp", "ep"
    uses_seed = job.weight_files is None or architecture.has_dropout or job.source.param_index.has_adapters
    return flatten(
        {
            "model": {**architecture.to_dict(), "weights": job.weights_fingerprint},
            **({"transformers": version("transformers")} if architecture.transformers else {}),
            "model.new_tokens": len(job.source.adaptation.token_ids),
            "peft": asdict(settings.peft),
            "seed": settings.seed if uses_seed else None,
            "parallelism": {key: getattr(settings.parallelism, key) for key in sizes}
            | {"layers": job.placement.layers},
            "optimizer": {key: value for key, value in settings.optimizer.algorithm.items() if key != "lr"},
            "optimizer.groups": list(map(asdict, settings.optimizer.groups)),
            "precision": settings.precision.name,
            "precision.param_dtype": settings.precision.param_dtype,
            "link": {"codec": settings.link.codec},
        }
    )
