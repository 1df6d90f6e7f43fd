"""The devices of the node that this process runs on."""

from pathlib import Path

import psutil

from cluster.devices.nvidia import NvidiaGauge, find_gpus
from cluster.devices.simulated import SimulatedGauge, memory_folder, simulated_gpu
from cluster.protocol.devices import Device, Gauge, Reading


def find_devices(node: str, simulate: int = 0) -> list[Device]:
    """Simulated GPUs stand in place of the real ones, never beside them."""
    gpus = [simulated_gpu(node, str(number)) for number in range(simulate)] or find_gpus(node)
    return [*gpus, cpu_of(node, not gpus)]


def cpu_of(node: str, bookable: bool) -> Device:
    return Device(f"cpu-{node}", node, "cpu", "CPU", psutil.virtual_memory().total, bookable)


def gauge_for(device: Device, run: Path) -> Gauge:
    match device.kind:
        case "gpu":
            return NvidiaGauge(device.id)
        case "simulated":
            return SimulatedGauge(memory_folder(run, device.id))
        case "cpu":
            return CpuGauge()


class CpuGauge:
    def read(self) -> Reading:
        memory = psutil.virtual_memory()
        return Reading(used_bytes=memory.total - memory.available, utilization_percent=round(psutil.cpu_percent()))
