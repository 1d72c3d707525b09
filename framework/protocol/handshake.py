"""Checks that the settings of the two sites are compatible, and says which of them the edge chooses."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from importlib.metadata import version
from typing import Any, Literal

from framework.config.settings import Component, CountOrZero, Decay, DType, ParameterGroup, Peft, Pieces, flatten
from framework.errors import Dismissed, Reconfigured, Refused, Reshaped
from framework.link.frames import validated
from framework.link.gateway import Gateway
from framework.link.handshake import greet
from framework.protocol.job import RankJob


@dataclass(frozen=True)
class EdgeChoices:
    """The settings that a separately started cloud takes from its edge. Its command fixes its models and devices."""

    weights: str
    """The fingerprint of the model's weights, by which the cloud knows which of its own models is meant."""
    hidden_dropout: Decay | None
    attention_dropout: Decay | None
    edge_tp: Pieces
    edge_cp: Pieces
    edge_dp: Pieces | None
    """`None` in an elastic run, in which the edge follows the cloud's replicas."""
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
        if "model.weights" in different:  # All else that differs follows from that.
            raise Refused(
                f"The edge and the cloud disagree: model.weights is {ours['model.weights']} here and "
                f"{theirs.get('model.weights')!s:.80} there. The edge's model.path must have the weights of the "
                "cloud's model.path, or of one in its link.models."
            )
        details = (f"{key:.80} is {ours.get(key)} here and {theirs.get(key)!s:.80} there" for key in different[:6])
        raise Refused(f"The edge and the cloud disagree: {'; '.join(details)}.")
    if reshaped:
        gateway.close()
        raise Reshaped(validated(int, their_replicas, "The number of replicas"))


def _choices(job: RankJob) -> EdgeChoices:
    settings = job.settings
    uses_seed = job.weight_files is None or job.source.architecture.has_dropout or job.source.param_index.has_adapters
    precision: Any = settings.precision.name
    architecture = settings.model.architecture or {}
    parallelism = settings.parallelism
    return EdgeChoices(
        weights=job.weights_fingerprint,
        hidden_dropout=architecture.get("hidden_dropout"),
        attention_dropout=architecture.get("attention_dropout"),
        edge_tp=parallelism.edge_tp,
        edge_cp=parallelism.edge_cp,
        edge_dp=None if parallelism.elastic else parallelism.edge_dp,
        seed=settings.seed if uses_seed else None,
        peft=settings.peft,
        layers=list(job.placement.layers),
        optimizer={key: value for key, value in settings.optimizer.algorithm.items() if key != "lr"},
        groups=settings.optimizer.groups,
        precision=precision,
        param_dtype=settings.precision.param_dtype,
        codec=settings.link.codec,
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
