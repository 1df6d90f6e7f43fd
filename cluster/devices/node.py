"""Finds and reads the devices of the node that this process runs on, whatever their kind."""

from collections.abc import Sequence
from pathlib import Path

import psutil

from cluster.common.paths import Paths
from cluster.devices.nvidia import NvidiaMonitor, find_gpus
from cluster.devices.simulated import SimulatedMonitor, memory_folder, simulated_gpu
from cluster.protocol.devices import Device, DeviceLost, DeviceMonitor, DeviceTelemetry
from cluster.protocol.engines import DeviceStatus


def find_devices(node: str, simulate: int = 0) -> list[Device]:
    """Returns the node's GPUs and then its CPU. Simulated GPUs replace the real ones, and never stand beside them."""
    gpus = [simulated_gpu(node, str(number)) for number in range(simulate)] or find_gpus(node)
    return [*gpus, cpu_of(node, not gpus)]


def cpu_of(node: str, bookable: bool) -> Device:
    return Device(f"cpu-{node}", node, "cpu", "CPU", psutil.virtual_memory().total, bookable)


def read_devices(devices: Sequence[Device], paths: Paths) -> list[DeviceStatus]:
    """Reads each device without its owner, so all memory in use counts as other programs'."""
    statuses = []
    for device in devices:
        try:
            reading = monitor_for(device, paths.run).read()
            statuses.append(DeviceStatus(device, reading=reading, foreign_bytes=reading.used_bytes or 0))
        except DeviceLost as error:
            statuses.append(DeviceStatus(device, "lost", str(error)))
    return statuses


def monitor_for(device: Device, run_folder: Path) -> DeviceMonitor:
    match device.kind:
        case "gpu":
            return NvidiaMonitor(device.id)
        case "simulated":
            return SimulatedMonitor(memory_folder(run_folder, device.id))
        case "cpu":
            return CpuMonitor()


class CpuMonitor:
    """Reads the node's own memory and CPU load."""

    def read(self) -> DeviceTelemetry:
        memory = psutil.virtual_memory()
        used_bytes = memory.total - memory.available
        return DeviceTelemetry(used_bytes, utilization_percent=round(psutil.cpu_percent()))
