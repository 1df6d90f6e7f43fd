"""Runs the trial's checks in order and within its time, and writes the report however far they came."""

import asyncio
import json
import platform
import shutil
import signal
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cluster.cli.local_server import local_servers
from cluster.cli.output import note, say, show_json
from cluster.cli.trial import device_checks, server
from cluster.cli.trial.engine_checks import EngineChecks
from cluster.cli.trial.report import Finding, Report
from cluster.common.build import BUILD
from cluster.common.errors import SlotbookError
from cluster.common.event_loop import within
from cluster.common.paths import Paths
from cluster.common.units import format_size
from cluster.config.file import load_config
from cluster.config.models import ModelConfig
from cluster.config.schema import Config
from cluster.devices.node import find_devices
from cluster.protocol.devices import TOLERANCE_BYTES, Device
from cluster.runtime.local_device import LocalDevice

REPORT = Path("slotbook-gpu-trial.json")
CHECKS_WITHIN_S = 600 - server.STOP_WITHIN_S - 20
"""The whole trial takes at most ten minutes, with the time to stop its server."""


def run(config_file: Path | None, simulate: int, *, as_json: bool) -> None:
    """Tries the first model of the configuration that generates on a GPU, and fails at the end if any check did."""
    config = load_config(config_file)
    model = next((m for m in config.models if m.runs_engines and m.task == "generate" and m.gpus), None)
    if not (gpus := [device for device in find_devices(server.MODEL, simulate) if device.kind != "cpu"]):
        raise SlotbookError("NVML finds no GPU here. To see what the trial does, add --simulate 1.")
    if not model:
        raise SlotbookError("The trial needs a model that generates on a GPU, and the configuration has none.")
    if not simulate and any(not other.read_only for other in local_servers()):
        raise SlotbookError("Slotbook is serving on this machine. Stop it first, since the trial floods a GPU.")
    REPORT.touch()  # A folder that cannot be written is better found now than in ten minutes.
    report, began_s = Report(_private_texts(model)), time.monotonic()
    with tempfile.TemporaryDirectory(prefix="slotbook-trial-") as state:
        paths = Paths.find(Path(state))
        try:
            asyncio.run(_run_checks(_config_for(config, model), gpus, paths, simulate, report))
        finally:
            shutil.rmtree(paths.run, ignore_errors=True)
    machine = {"system": f"{platform.system()} {platform.machine()}", "python": platform.python_version()}
    summary = {"slotbook": BUILD, "simulated": bool(simulate), **machine}
    summary |= {"seconds": round(time.monotonic() - began_s), "checks": report.checks}
    REPORT.write_text(json.dumps(summary, indent=2) + "\n")
    show_json(summary) if as_json else say(f"The report is in {REPORT}. It holds no prompts, keys or host names.")
    if report.failed:
        raise SlotbookError(f"These checks failed: {', '.join(report.failed)}.")


async def _run_checks(config: Any, gpus: Sequence[Device], paths: Paths, simulate: int, report: Report) -> None:
    """Runs the checks until the time is up or a signal comes. An error ends those that depend on the same server."""
    loop, devices = asyncio.get_running_loop(), [LocalDevice(gpu, paths) for gpu in gpus]

    async def check_all() -> None:
        with report.failing("the driver"):
            for number, local in enumerate(devices):
                report.add(f"GPU {number}", await device_checks.readings(local))
            await device_checks.check_memory(devices[0], paths, report)
        with report.failing("the engine"):
            await _check_engine(config, devices, paths, simulate, report)

    checking = asyncio.create_task(check_all())
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(stop_signal, checking.cancel)
    try:
        await within(CHECKS_WITHIN_S, checking)
    except TimeoutError:
        report.add("time", Finding("failed", "ten minutes were not enough. `doctor --fix` does the downloads ahead"))
    except asyncio.CancelledError:
        report.add("time", Finding("failed", "the trial was stopped before its end"))


async def _check_engine(
    config: Any, devices: Sequence[LocalDevice], paths: Paths, simulate: int, report: Report
) -> None:
    async def used_bytes() -> int:
        return sum([(await local.read()).used_bytes or 0 for local in devices])

    before = await used_bytes()
    note("Starting the engine, which can take minutes")
    async with server.serving(config, paths, simulate) as running:
        checks = EngineChecks(running)
        report.add("engine's memory", await checks.memory())
        report.add("profile", await checks.profile())
        report.add("step model", await checks.step_model())
        report.add("seat under a flood", await checks.seat())
    left = max(0, await used_bytes() - before)
    is_clean = left <= TOLERANCE_BYTES and not any(local.quarantine for local in devices)
    detail = f"{format_size(left)} stayed taken after it had stopped"
    report.add("engine's release", Finding("ok" if is_clean else "failed", detail, {"left_bytes": left}))


def _config_for(config: Config, model: ModelConfig) -> dict[str, Any]:
    """Returns a configuration with one replica of the model as its engine would be started, and nothing else."""
    kept = {*model.engine_settings, "context", "start_timeout"}
    settings = model.model_dump(mode="json", include=kept, exclude_unset=True) | {"name": server.MODEL}
    return {"models": [settings], "cache": config.cache.model_dump(mode="json", exclude_unset=True)}


def _private_texts(model: ModelConfig) -> list[str]:
    """An engine's error may quote its settings, which can name a private model or hold a secret."""
    settings = (part for argument in model.engine_args if (part := argument.rpartition("=")[2])[:1] != "-")
    return [model.source or "", *(text for text in (*settings, *model.engine_env.values()) if len(text) > 8)]
