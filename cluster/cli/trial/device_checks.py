"""Checks with two small processes that the driver shows whose memory is whose, and that memory comes back.

They are judged by the same rules as an owner's engines. The quarantine is kept in the trial's own state directory.
"""

import asyncio
import os
import secrets
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import asdict
from subprocess import PIPE, STDOUT

from cluster.cli.trial import holder
from cluster.cli.trial.report import Finding, Report, Verdict
from cluster.common import processes
from cluster.common.errors import Conflict, SlotbookError
from cluster.common.paths import Paths
from cluster.common.units import format_size
from cluster.devices import nvidia
from cluster.devices.simulated import memory_folder
from cluster.engines.adapter import gpu_environment
from cluster.protocol.devices import Device
from cluster.runtime.local_device import LocalDevice, Quarantine
from cluster.runtime.memory import MemoryUsage

_RETURNS_WITHIN_S = 10


async def readings(local: LocalDevice) -> Finding:
    device, reading = local.device, await local.read()
    figures = asdict(reading) | {"processes": len(reading.processes)}
    missing = [name for name, value in figures.items() if value is None]
    detail = f"{device.type} with {format_size(device.memory_bytes)}"
    detail += f", which does not give {', '.join(missing)}" if missing else ""
    if device.kind == "gpu":
        cuda, capability = nvidia.cuda_support(device.id)
        figures |= {"driver": nvidia.driver_version(), "cuda": cuda, "compute_capability": capability}
    verdict: Verdict = "failed" if not device.memory_bytes else "note" if missing else "ok"
    return Finding(verdict, detail, {"type": device.type, "memory_bytes": device.memory_bytes, **figures})


async def check_memory(local: LocalDevice, paths: Paths, report: Report) -> None:
    """Has one process stand for an engine, and another for a stranger's program that starts after it."""
    before = await local.read()
    async with _holding(local.device, paths) as (pid, mark):
        usage = MemoryUsage(before, before).loaded(await local.read(), {pid})
        report.add("ownership", _ownership(usage))
        async with _holding(local.device, paths):
            # No process has this mark, so to the quarantine the memory is leaked.
            local.save_quarantine(Quarantine("This is a trial.", secrets.token_hex(16), usage))
            if await _is_cleared(local):
                report.add("quarantine", Finding("failed", "memory that stayed taken was not noticed"))
            else:
                report.add("quarantine", Finding("ok", "memory that stayed taken kept the GPU in quarantine"))
            await asyncio.to_thread(processes.end_marked, processes.ENGINE_MARK, mark, grace_s=0)
            report.add("release", await _release(local, usage))


def _ownership(usage: MemoryUsage) -> Finding:
    figures = {"asked_bytes": holder.HELD_BYTES, "measured_bytes": usage.size_bytes, "by_process": usage.by_process}
    detail = (
        f"a process that asked for {format_size(holder.HELD_BYTES)} was measured at {format_size(usage.size_bytes)}"
    )
    if not holder.HELD_BYTES <= usage.size_bytes < 2 * holder.HELD_BYTES:  # Its CUDA context comes on top.
        return Finding("failed", detail, figures)
    if usage.by_process:
        return Finding("ok", detail, figures)
    return Finding("note", f"{detail}, though not by its id, as is usual in a container", figures)


async def _release(local: LocalDevice, usage: MemoryUsage) -> Finding:
    began_s = time.monotonic()
    while missing := usage.missing_bytes(await local.read()):
        if time.monotonic() - began_s > _RETURNS_WITHIN_S:
            detail = f"{format_size(missing)} of a killed process seemed to stay taken, beside another's memory"
            return Finding("failed", detail, {"missing_bytes": missing})
        await asyncio.sleep(0.05)
    seconds = round(time.monotonic() - began_s, 2)
    if not await _is_cleared(local):
        return Finding("failed", "the memory came back, but the quarantine could not be cleared")
    return Finding("ok", f"a killed process's memory came back in {seconds} s, beside another's", {"seconds": seconds})


async def _is_cleared(local: LocalDevice) -> bool:
    try:
        await local.clear_quarantine()
    except Conflict:
        return False
    return True


@asynccontextmanager
async def _holding(device: Device, paths: Paths) -> AsyncIterator[tuple[int, str]]:
    """Yields the id and the mark of a process that has taken memory on the device."""
    mark, folder = secrets.token_hex(16), [memory_folder(paths.run, device.id)] * (device.kind == "simulated")
    environment = os.environ | gpu_environment((device,)) | processes.mark(processes.ENGINE_MARK, mark)
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-P", "-m", holder.__name__, *folder, env=environment, stdin=PIPE, stdout=PIPE, stderr=STDOUT
    )
    try:
        assert process.stdout
        if (said := await process.stdout.readline()) != b"held\n":
            cause = (said + await process.stdout.read()).decode(errors="replace").strip().rpartition("\n")[2]
            raise SlotbookError(f"A process could not take memory on the GPU. {cause}")
        yield process.pid, mark
    finally:
        await asyncio.to_thread(processes.end_marked, processes.ENGINE_MARK, mark, grace_s=0)
