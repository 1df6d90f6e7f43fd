"""Finds and reads NVIDIA GPUs, through NVML."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import psutil
import pynvml

from cluster.common.errors import SlotbookError
from cluster.protocol.devices import Device, DeviceLost, DeviceTelemetry


def find_gpus(node: str) -> list[Device]:
    """Returns the GPUs that CUDA_VISIBLE_DEVICES allows, which names them by UUID or by nvidia-smi's numbers."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and not visible.strip():
        return []
    try:
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        gpus = [_describe(handle, node) for handle in handles]
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        return []  # The machine has no GPU. Any other error means that it has a broken one.
    except pynvml.NVMLError as error:
        raise SlotbookError(
            f"The NVIDIA driver does not work: {error}. Repair it until nvidia-smi runs, or set "
            "CUDA_VISIBLE_DEVICES to nothing to serve on the CPU."
        ) from error
    if visible is None:
        return gpus
    names = [name.strip() for name in visible.split(",")]
    uuids = tuple(name for name in names if name.startswith("GPU-"))
    return [gpu for number, gpu in enumerate(gpus) if str(number) in names or gpu.id.startswith(uuids)]


def read_gpu(uuid: str) -> DeviceTelemetry:
    """Reads one GPU. It raises DeviceLost if the GPU no longer answers."""
    try:
        _start_nvml()
        handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        memory = _query(pynvml.nvmlDeviceGetMemoryInfo, handle)
        rates = _query(pynvml.nvmlDeviceGetUtilizationRates, handle)
        milliwatts = _query(pynvml.nvmlDeviceGetPowerUsage, handle)
        temperature = _query(pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU)
        processes = _query(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or []
    except pynvml.NVMLError as error:
        raise DeviceLost(f"{uuid} does not answer: {error}. Check it with nvidia-smi.") from error
    return DeviceTelemetry(
        used_bytes=None if memory is None else memory.total - memory.free,
        utilization_percent=None if rates is None else rates.gpu,
        temperature_c=temperature,
        power_w=None if milliwatts is None else milliwatts / 1000,
        processes={process.pid: process.usedGpuMemory for process in processes},
    )


def cuda_support(uuid: str) -> tuple[int, tuple[int, int]]:
    """Returns the newest major version of CUDA that the driver supports, and the GPU's compute capability."""
    try:
        _start_nvml()
        major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(pynvml.nvmlDeviceGetHandleByUUID(uuid))
        return pynvml.nvmlSystemGetCudaDriverVersion() // 1000, (major, minor)
    except pynvml.NVMLError as error:
        raise DeviceLost(f"{uuid} does not answer: {error}. Check it with nvidia-smi.") from error


def driver_version() -> str:
    _start_nvml()
    return str(pynvml.nvmlSystemGetDriverVersion())


@cache
def _start_nvml() -> None:
    pynvml.nvmlInit()


def _describe(handle: object, node: str) -> Device:
    try:
        memory_bytes = pynvml.nvmlDeviceGetMemoryInfo(handle).total
    except pynvml.NVMLError_NotSupported:  # With unified memory, the GPU uses the node's own.
        memory_bytes = psutil.virtual_memory().total
    except pynvml.NVMLError_NoPermission:  # A GPU that MIG has split is listed, but nothing fits on it.
        memory_bytes = 0
    uuid, name = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
    return Device(uuid, node, "gpu", name, memory_bytes, bookable=memory_bytes > 0)


def _query(query: Callable[..., Any], *arguments: object) -> Any:
    """Returns the result of an NVML query, or None if the GPU works but cannot answer this one query."""
    try:
        return query(*arguments)
    except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_NoPermission, pynvml.NVMLError_FunctionNotFound):
        return None
