"""Finds and reads the devices of the node that this process runs on, whatever their kind."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from cluster.common.paths import Paths
from cluster.devices.nvidia import find_gpus, read_gpu
from cluster.devices.simulated import SIMULATED_HOST_BYTES, memory_folder, read_simulated, simulated_gpu
from cluster.protocol.devices import Device, DeviceLost, DeviceTelemetry
from cluster.protocol.engines import DeviceStatus, HostMemory

_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def find_devices(node: str, simulate: int = 0, *, book_cpu: bool = True) -> list[Device]:
    """Returns the node's GPUs and then its CPU. Simulated GPUs replace the real ones, and never stand beside them."""
    gpus = [simulated_gpu(node, str(number)) for number in range(simulate)] or find_gpus(node)
    return [*gpus, cpu_of(node, book_cpu and not gpus)]


def cpu_of(node: str, bookable: bool) -> Device:
    return Device(f"cpu-{node}", node, "cpu", "CPU", psutil.virtual_memory().total, bookable)


def read_devices(devices: Sequence[Device], paths: Paths) -> list[DeviceStatus]:
    """Reads each device without its owner, so all memory in use counts as other programs'."""
    statuses = []
    for device in devices:
        try:
            reading = read_device(device, paths.run)
            statuses.append(DeviceStatus(device, reading=reading, foreign_bytes=reading.used_bytes or 0))
        except DeviceLost as error:
            statuses.append(DeviceStatus(device, "lost", str(error)))
    return statuses


def read_host_memory(device: Device) -> HostMemory:
    """Measures the memory of a device's node, up to a container's limit. A simulated GPU has a simulated node."""
    if device.kind == "simulated":
        return HostMemory(SIMULATED_HOST_BYTES, SIMULATED_HOST_BYTES)
    memory, limits = psutil.virtual_memory(), []
    for file in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # Without a limit, the file is missing or says "max".
            limits.append(int(file.read_text()))
    return HostMemory(min([memory.total, *limits]), memory.available)


def read_device(device: Device, run_folder: Path) -> DeviceTelemetry:
    """Measures a device. For a CPU that is the node's own memory and load."""
    if device.kind == "gpu":
        return read_gpu(device.id)
    if device.kind == "simulated":
        return read_simulated(memory_folder(run_folder, device.id))
    memory = psutil.virtual_memory()
    return DeviceTelemetry(memory.total - memory.available, utilization_percent=round(psutil.cpu_percent()))
