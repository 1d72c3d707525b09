"""Finds the bottleneck of a step: the part of the hardware whose speed matters most."""

from collections.abc import Iterator
from dataclasses import replace

from framework.planning.costs import CostModel
from framework.planning.forecast import Forecast, forecast

_SPEEDUP = 2


def savings(predicted: Forecast) -> dict[str, float]:
    """For each part of the hardware, the share of a step that it would save at twice its speed, largest first."""
    saved = {
        part: max(0.0, 1 - forecast(predicted.scenario, model).step_seconds / predicted.step_seconds)
        for part, model in _with_one_part_faster(predicted.model)
    }
    return dict(sorted(saved.items(), key=lambda item: -item[1]))


def _with_one_part_faster(model: CostModel) -> Iterator[tuple[str, CostModel]]:
    edge, *cloud = devices = model.devices
    if model.scenario.schedule.has_link:
        yield "the edge", replace(model, devices=[edge.faster(_SPEEDUP), *cloud])
        yield "the cloud", replace(model, devices=[edge, *(device.faster(_SPEEDUP) for device in cloud)])
        if model.scenario.settings.link.mbit_per_s:
            yield "the link's bandwidth", replace(model, link_bytes_per_second=model.link_bytes_per_second * _SPEEDUP)
        if model.link_delay_s:
            yield "the link's delay", replace(model, link_delay_s=model.link_delay_s / _SPEEDUP)
    else:
        yield "the devices", replace(model, devices=[device.faster(_SPEEDUP) for device in devices])
    if any(device.is_gpu and device.layer_seconds for device in devices):
        hosted = [replace(d, layer_seconds=d.layer_seconds / _SPEEDUP) if d.is_gpu else d for d in devices]
        yield "the GPUs' hosts", replace(model, devices=hosted)
    if any(len(block.ranks) > 1 for block in model.scenario.placement.grid.blocks):
        connected = [replace(device, interconnect=device.interconnect.faster(_SPEEDUP)) for device in devices]
        yield "the interconnect", replace(model, devices=connected)
