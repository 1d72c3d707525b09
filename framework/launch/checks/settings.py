"""Validates a run's settings, model and layout before any rank starts. The data is read elsewhere."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import TYPE_CHECKING

from framework.config.components import build, checked
from framework.config.settings import Component, Decay, Lora, NonNegative, QLora, Settings, TrainerSettings
from framework.data.sources.files import Source, find_sources, hub_revisions
from framework.errors import UserError
from framework.layout.validation import check_layout
from framework.link.addresses import check_link
from framework.model.hf.source import ModelSource, WeightFiles, find_model
from framework.model.spec.architecture import TRAINING_ONLY
from framework.optim.clipping import ClipPolicy
from framework.optim.groups import frozen_parameters
from framework.optim.lr_schedules import LrSchedule
from framework.runs.schemas import revision_key
from framework.schedules import Costs, Schedule
from framework.schedules.checker import check
from framework.schedules.choice import MicrobatchCounter, build_schedule
from framework.schedules.step_size import StepSize
from framework.system.terminal import print_warning
from framework.trainer.callback import build_callbacks
from framework.worker.callback import build_worker_callbacks

if TYPE_CHECKING:
    from framework.objectives import Objective


@dataclass(frozen=True)
class Checked:
    """What `check_settings` has built and found on the way."""

    schedule: Schedule
    model: ModelSource
    data: dict[str, list[Source]]
    revisions: dict[str, str]
    """The commit of each repository on the Hub."""


def check_settings(settings: Settings, with_data: bool = True, revisions: Mapping[str, str] | None = None) -> Checked:
    """Runs the checks that need no torch, no tokenizer and no weights. `revisions` are those of an earlier start."""
    _check_usual_numbers(settings.optimizer.algorithm)
    build(ClipPolicy, settings.optimizer.clip, "optimizer.clip")
    build(LrSchedule, settings.optimizer.lr_schedule, "optimizer.lr_schedule")
    build_callbacks(settings.callbacks)
    build_worker_callbacks(settings.worker_callbacks)

    schedule = build_schedule(settings.parallelism)
    topology = schedule.topology
    check_link(settings.link, topology.has_link)
    data = find_sources(settings.data, revisions) if with_data else {}
    key = revision_key("models", settings.model.path, settings.model.revision)
    revision = (revisions or {}).get(key, settings.model.revision)
    model = find_model(replace(settings.model, revision=revision), settings.peft)
    peft = model.adaptation.peft
    if model.adapter and isinstance(peft, Lora):
        adapters = f"{len(peft.target_modules)} modules, at rank {peft.rank} and alpha {peft.alpha:g}"
        print_warning(f"Training continues from the stored adapter, which overrides peft's settings: {adapters}.")
    if model.adapter and model.adapter.nf4 and settings.peft.method in ("lora", "lu_lora"):
        print_warning(
            "The adapter was trained on a base in NF4, and now gets the unrounded one. peft=qlora keeps that."
        )
    model = replace(model, frozen=frozen_parameters(model.param_index, settings.optimizer.groups))

    check_layout(settings, schedule, model.architecture)
    batch_size = settings.trainer.batch_size
    microbatches = MicrobatchCounter(settings.parallelism, schedule).for_training(StepSize(batch_size, 0), 1)
    check(schedule.order(microbatches, Costs.from_forward([1.0] * topology.stages)), topology, microbatches)
    return Checked(schedule, model, data, ({key: model.revision} if model.revision else {}) | hub_revisions(data))


def _check_usual_numbers(optimizer: Component) -> None:
    """Checks the optimizer's common arguments early. It checks them too, but only once torch is imported."""
    for key, kind in {"lr": NonNegative, "betas": Decay, "eps": NonNegative, "weight_decay": NonNegative}.items():
        given = optimizer.get(key)
        for number in filter(None, given if isinstance(given, list) else [given]):
            checked(kind, number, f"optimizer.{key}")


def check_consent(settings: Settings) -> None:
    """Checks that the user has said what the cloud may read, before an edge sends anything."""
    link = settings.link
    pseudonyms = settings.data.pseudonyms
    if link.site == "edge" and link.cloud_may_read is None:
        raise UserError(
            "Whoever runs the cloud can recover nearly all of your text from what the edge sends. `horseshoe audit` "
            "shows how much, for your model and data. Say what the cloud may read:\n"
            "  link.cloud_may_read=text        all of it\n"
            "  link.cloud_may_read=pseudonyms  the same, but with most names, addresses, numbers and credentials "
            "replaced, or else what data.pseudonyms lists. This is no anonymisation."
        )
    if link.cloud_may_read == "pseudonyms" and not (pseudonyms.kinds or pseudonyms.names or pseudonyms.patterns):
        raise UserError("link.cloud_may_read=pseudonyms needs data.pseudonyms. Set data.pseudonyms.kinds=all.")


def check_device(settings: TrainerSettings) -> None:
    import torch

    if settings.device == "cuda" and not torch.cuda.device_count():
        raise UserError("trainer.device=cuda, but torch finds no GPU on this machine. Set trainer.device=auto.")


def check_with_torch(settings: Settings) -> None:
    """Checks the device, the precision, the codec and the optimizer. That takes seconds of imports."""
    check_device(settings.trainer)

    from framework.distributed.precision import Precision
    from framework.link.codecs import Codec
    from framework.optim.optimizer import check_optimizer

    Precision(settings.precision.resolved(has_bf16=False))
    build(Codec, settings.link.codec, "link.codec")
    check_optimizer(settings.optimizer.algorithm)


def checked_objective(settings: Settings, model: ModelSource) -> "Objective":
    """Builds the objective and tries it out, which needs torch."""
    from framework.objectives import Objective
    from framework.objectives.trial import trial_samples, try_objective

    objective = build(Objective, settings.objective, "objective")
    try_objective(objective, trial_samples(objective, settings.data.fields))
    shape = model.architecture
    if objective.takes_pairs and shape.mtp_num_layers and shape.mtp_loss_scaling_factor:
        raise UserError(
            "Multi-token prediction would learn the rejected answers too. Set model.architecture.mtp_num_layers=0."
        )
    rates = {f"+model.architecture.{key}": getattr(shape, key) for key in TRAINING_ONLY if key.endswith("dropout")}
    rates["peft.dropout"] = settings.peft.dropout if isinstance(settings.peft, Lora) else 0
    noisy = " ".join(f"{key}=0" for key, rate in rates.items() if rate)
    if shape.transformers and shape.has_dropout:
        noisy += " set the config's dropout to 0 in model.config_overrides"
    if objective.needs_reference and noisy:
        print_warning(
            f"The reference model has no dropout, so dropout adds noise to rewards. To train without: {noisy}"
        )
    return objective


def checked_weight_files(model: ModelSource) -> WeightFiles | None:
    from framework.model.hf.weights import check_weights

    merges_nf4 = model.adapter and model.adapter.nf4 and not model.param_index.has_adapters
    if (merges_nf4 or isinstance(model.adaptation.peft, QLora)) and not find_spec("bitsandbytes"):
        raise UserError("Weights in NF4 need the bitsandbytes library: pip install bitsandbytes")
    if files := model.weight_files():
        check_weights(model, files)
    return files
