"""What a forecast knows of a device, and the GPUs that it knows by name."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from framework.config.settings import PrecisionSettings
from framework.layout.traffic import Interconnect

# The shares of a data sheet's figures that a run is assumed to reach. docs/planning.md says why.
FLOPS_SHARE = 0.45
BANDWIDTH_SHARE = 0.85
PEER_SHARE = 2 / 3
GPU_INTERCONNECT = Interconnect(node_gpus=8, node_rate=300e9, network_rate=40e9)
"""The default interconnect: H100s, each with a network adapter of 400 Gbit/s."""
CPU_LAYER_SECONDS = 6e-3  # It suits a slow CPU.
GPU_LAYER_SECONDS = 2e-3  # The host's time in experiments/speed, and a third more for kernel launches.


@dataclass(frozen=True)
class Device:
    """The device of each rank of one pipeline rank, with the rates that a run reaches on it."""

    name: str
    is_gpu: bool
    has_bf16: bool
    flops: float
    memory_bytes: float
    memory_bytes_per_second: float
    interconnect: Interconnect
    layer_seconds: float = 0.0
    """The host's time to start the operations of one layer's passes, whatever their size."""
    streaming_share: float = 1.0
    """The share of `memory_bytes_per_second` at which a product with few tokens gets through its matrix."""
    memory_id: str | None = None
    """An id that is equal for the devices that share `memory_bytes`, as CPUs do. With `None`, each has its own."""
    ranks_on_memory: int = 1
    """How many of the pipeline rank's ranks allocate from that memory."""

    def faster(self, factor: float) -> "Device":
        """Scales its speed. A GPU's host stays as it is, and a CPU is its own host."""
        bandwidth = self.memory_bytes_per_second * factor
        host = self.layer_seconds if self.is_gpu else self.layer_seconds / factor
        return replace(self, flops=self.flops * factor, memory_bytes_per_second=bandwidth, layer_seconds=host)


class DataSheet(NamedTuple):
    """A GPU's figures as its maker gives them. The 16-bit products are dense, and sum in fp32."""

    memory_gb: float
    tflops_16_bit: float
    tflops_fp32: float
    memory_gb_per_s: float
    peer_gb_per_s: float
    """One way, by NVLink or else by PCIe."""

    def device(self, name: str, precision: PrecisionSettings) -> Device:
        tflops = self.tflops_fp32 if precision.dtype == "float32" else self.tflops_16_bit
        return Device(
            name,
            is_gpu=True,
            has_bf16=True,
            flops=FLOPS_SHARE * tflops * 1e12,
            memory_bytes=self.memory_gb * 1e9,
            memory_bytes_per_second=BANDWIDTH_SHARE * self.memory_gb_per_s * 1e9,
            interconnect=replace(GPU_INTERCONNECT, node_rate=PEER_SHARE * self.peer_gb_per_s * 1e9),
            layer_seconds=GPU_LAYER_SECONDS,
        )


GPUS = {
    "l4": DataSheet(24, 121, 30.3, 300, 32),
    "a10": DataSheet(24, 125, 31.2, 600, 32),
    "rtx4090": DataSheet(24, 165, 82.6, 1008, 32),
    "l40s": DataSheet(48, 362, 91.6, 864, 32),
    "a100-40gb": DataSheet(40, 312, 19.5, 1555, 300),
    "a100-80gb": DataSheet(80, 312, 19.5, 2039, 300),
    "h100": DataSheet(80, 989, 67, 3350, 450),
    "h200": DataSheet(141, 989, 67, 4800, 450),
    "b200": DataSheet(180, 2250, 80, 8000, 900),
}
"""Where a GPU comes in several forms, this is the SXM one."""
