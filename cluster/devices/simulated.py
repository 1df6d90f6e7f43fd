"""Simulated GPUs. The memory of each is a folder, in which each process writes a file with the size that it takes."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

from cluster.common.processes import is_alive
from cluster.common.units import GIB
from cluster.protocol.devices import SIMULATED_TYPE, Device, DeviceTelemetry

SIMULATED_HOST_BYTES = 128 * GIB
_LEAKED = ".leaked"


def simulated_gpu(node: str, number: str) -> Device:
    return Device(f"simulated-{node}-{number}", node, "simulated", SIMULATED_TYPE, 24 * GIB)


def memory_folder(run: Path, device_id: str) -> Path:
    return run / "memory" / device_id


def take_memory(folder: Path, size_bytes: int, *, leak: bool = False) -> None:
    """Takes memory until this process ends or, with `leak`, until its file is removed."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{os.getpid()}{_LEAKED if leak else ''}").write_text(str(size_bytes))


def read_simulated(folder: Path) -> DeviceTelemetry:
    """Reads a simulated GPU, and frees the memory of processes that have ended."""
    processes: dict[int, int] = {}
    leaked = 0
    for file in folder.glob("*"):
        with suppress(FileNotFoundError):
            size = int(file.read_text() or 0)
            if _is_running(int(file.stem)):
                processes[int(file.stem)] = size
            elif file.suffix == _LEAKED:
                leaked += size
            else:
                file.unlink()
    return DeviceTelemetry(used_bytes=sum(processes.values()) + leaked, processes=processes)


def _is_running(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        return is_alive(psutil.Process(pid))
    return False
