"""Gives each pipeline rank its device: a named GPU, one that is described by its rates, or this machine's."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from framework.config.settings import Settings
from framework.layout.placement import Placement, Workload
from framework.layout.traffic import Interconnect
from framework.planning.devices import GPU_INTERCONNECT, GPUS, Device

CPU = "cpu"
"""The name of this machine's CPU."""


@dataclass(frozen=True)
class DeviceChoice:
    """A device as the user has named or described it."""

    name: str | None
    """A key of `GPUS`, or `CPU`. `None` is a device of `trainer.peak_tflops` if that is set, or else this machine's."""
    figures: Mapping[str, Any] = field(default_factory=dict)
    """Fields of `Device` that replace its own."""


@dataclass(frozen=True)
class Hardware:
    """The devices of a run, whatever its layout."""

    first: DeviceChoice
    """For the first pipeline rank, which under `ldt` is the edge."""
    others: DeviceChoice
    connections: Mapping[str, Any] = field(default_factory=dict)
    """Fields of `Interconnect` that replace the devices' own."""

    def devices(self, settings: Settings, placement: Placement, workload: Workload) -> list[Device]:
        choices = [self.first, *[self.others] * (placement.topology.ranks - 1)]
        found: dict[int, Device] = {}
        for name in {choice.name for choice in choices}:
            pp_ranks = [rank for rank, choice in enumerate(choices) if choice.name == name]
            if name in GPUS:
                found |= dict.fromkeys(pp_ranks, GPUS[name].device(name, settings.precision))
            elif name is None and settings.trainer.peak_tflops:
                described = _described(settings.trainer.peak_tflops, is_gpu=settings.trainer.device != "cpu")
                found |= dict.fromkeys(pp_ranks, described)
            else:
                from framework.planning.probe import probe_devices

                trainer = replace(settings.trainer, device="cpu") if name == CPU else settings.trainer
                found |= probe_devices(replace(settings, trainer=trainer), placement, workload, pp_ranks)
        return [
            replace(found[rank], **choice.figures, interconnect=replace(found[rank].interconnect, **self.connections))
            for rank, choice in enumerate(choices)
        ]


def _described(tflops: float, is_gpu: bool) -> Device:
    interconnect = GPU_INTERCONNECT if is_gpu else Interconnect()
    return Device("a GPU" if is_gpu else "a CPU", is_gpu, is_gpu, tflops * 1e12, 80e9, 1000e9, interconnect)
