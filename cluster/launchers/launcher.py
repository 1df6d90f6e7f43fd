"""Runs a launcher's commands, each for a bounded time and with bounded output.

No argument is ever filled in. All that a command is told is in its environment, so no token shows in a list of
processes, and no shell reads a name as code.
"""

import asyncio
import os
import re
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from tempfile import TemporaryFile
from typing import IO

from cluster.common.errors import SlotbookError, explain
from cluster.common.units import MIB
from cluster.config.rent import CommandsConfig, RentConfig

NOTHING_STARTED = os.EX_TEMPFAIL
"""A start command exits with this status, 75, if it is sure that it started no machine."""
WITHIN_S = 120.0
_MOST_OUTPUT = MIB
_SHOWN_CHARACTERS = 300
_PROGRAM = sys.executable, "-P", "-m", "cluster.launchers.hf_jobs"
_JOBS = CommandsConfig(start=(*_PROGRAM, "start"), stop=(*_PROGRAM, "stop"), list=(*_PROGRAM, "list"))


class NothingStarted(SlotbookError):
    """The command certainly had no effect. After any other failure, it may have had one."""


class Launcher:
    """A launcher knows each machine by the name of its host."""

    def __init__(self, config: RentConfig, url: str) -> None:
        self._environment = {
            "SLOTBOOK_JOIN_URL": url,
            "SLOTBOOK_JOIN_FLAGS": " ".join(f"--allow={one}" for one in config.allow),
        }
        if jobs := config.huggingface:
            self._commands = _JOBS
            self._environment |= {
                "SLOTBOOK_JOBS": jobs.model_dump_json(),
                "SLOTBOOK_JOIN_WITHIN_S": _seconds(config.join_within),
            }
        else:
            assert config.commands
            self._commands = config.commands

    async def start(self, host: str, flavor: str, timeout: timedelta, token: str) -> None:
        told = {"SLOTBOOK_HOST": host, "SLOTBOOK_FLAVOR": flavor, "SLOTBOOK_TIMEOUT_S": _seconds(timeout)}
        try:
            await self._run("start", self._commands.start, told | {"SLOTBOOK_JOIN_TOKEN": token}, hidden=token)
        except OSError as error:
            raise NothingStarted(explain(error)) from None

    async def stop(self, host: str) -> None:
        await self._run("stop", self._commands.stop, {"SLOTBOOK_HOST": host})

    async def running(self) -> frozenset[str]:
        """Returns the names of the machines that run or are starting, which may include other people's."""
        # A cloud's own tools print names in JSON, tables and paths, and a name that is missed would pass for stopped.
        return frozenset(re.findall(r"[\w-]+", await self._run("list", self._commands.list, {})))

    async def _run(self, verb: str, command: Sequence[str], told: Mapping[str, str], hidden: str = "") -> str:
        # These are files, since a pipe would be held open by whatever the command leaves running.
        with TemporaryFile() as output, TemporaryFile() as errors:
            process = await asyncio.create_subprocess_exec(
                *command,
                env=os.environ | self._environment | dict(told),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                start_new_session=True,
            )
            if excess := await _wait(process, (output, errors)):
                raise SlotbookError(f"The launcher's {verb} command {excess}, and was killed.")
            if not process.returncode:
                return _read(output)
            said = _read(errors).replace(hidden, "[token]") if hidden else _read(errors)
        last_line = "".join(said.strip().splitlines()[-1:])[:_SHOWN_CHARACTERS]
        kind = NothingStarted if process.returncode == NOTHING_STARTED else SlotbookError
        raise kind(f"The launcher's {verb} command exited with status {process.returncode}: {last_line!r}.")


async def _wait(process: asyncio.subprocess.Process, files: Sequence[IO[bytes]]) -> str | None:
    """Waits for the process to exit. If it passes a bound first, this kills its group and says which."""
    until_s, exited = time.monotonic() + WITHIN_S, asyncio.ensure_future(process.wait())
    try:
        while True:
            await asyncio.wait([exited], timeout=0.1)
            if any(os.fstat(file.fileno()).st_size > _MOST_OUTPUT for file in files):
                return "wrote more than 1 MiB"
            if exited.done():
                return None
            if time.monotonic() > until_s:
                return f"took more than {WITHIN_S:g} s"
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await exited


def _read(file: IO[bytes]) -> str:
    return os.pread(file.fileno(), _MOST_OUTPUT, 0).decode("utf-8-sig", errors="replace")


def _seconds(duration: timedelta) -> str:
    return str(int(duration.total_seconds()))
