"""One generation of an engine as a child process, with everything that it starts."""

import asyncio
import os
import secrets
import signal
import subprocess
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
import psutil

from cluster.common import processes
from cluster.common.units import MIB
from cluster.engines.adapter import EngineCommand, EngineLaunch, gpu_environment

_TERMINATE_GRACE_S = 5
_LONGEST_LOG_BYTES = 16 * MIB
_LAST_LINES = 12


@dataclass
class EngineProcess:
    """All that is needed to find it again after its owner restarts."""

    socket: Path
    log: Path
    mark: str = field(default_factory=lambda: secrets.token_hex(16))
    pid: int | None = None
    start_time: float | None = None

    def __post_init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None

    def start(self, launch: EngineLaunch, command: EngineCommand) -> None:
        # Ray gives its workers one OpenMP thread, which is no setting for an engine. Nor is it to have the keys.
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("RAY_", "AWS_", "SLOTBOOK_ADMIN_KEY")) and name != "OMP_NUM_THREADS"
        }
        environment = inherited | command.environment | launch.spec.model.engine_env
        environment |= gpu_environment(launch.spec.devices) | processes.mark(processes.ENGINE_MARK, self.mark)
        self.socket.parent.mkdir(parents=True, exist_ok=True)
        self.socket.unlink(missing_ok=True)
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            self.log.replace(self.log.with_suffix(".previous.log"))
        with self.log.open("ab") as log:
            # In a session of its own it outlives a crash of its owner, which then adopts it.
            self._child = subprocess.Popen(
                command.arguments,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.pid = self._child.pid
        self.start_time = psutil.Process(self.pid).create_time()

    def is_alive(self) -> bool:
        if self._child:
            return self._child.poll() is None
        if self.pid is None:
            return False
        try:
            process = psutil.Process(self.pid)
            return (
                process.create_time() == self.start_time
                and process.environ().get(processes.ENGINE_MARK) == self.mark
                and processes.is_alive(process)
            )
        except psutil.Error:
            return False

    @property
    def exit_code(self) -> int | None:
        """Negative for a signal. Only its own parent learns it."""
        return self._child.poll() if self._child else None

    def how_it_ended(self) -> str:
        code = self.exit_code
        if code is None:
            return "ended"
        return f"exited with code {code}" if code >= 0 else f"was ended by a signal ({signal.strsignal(-code)})"

    async def is_healthy(self, timeout_s: float) -> bool:
        connector = aiohttp.UnixConnector(str(self.socket))
        try:
            async with (
                aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(timeout_s)) as session,
                session.get("http://engine/health") as answer,
            ):
                return answer.ok
        except (aiohttp.ClientError, OSError):
            return False

    def tree(self) -> set[psutil.Process]:
        return processes.marked(processes.ENGINE_MARK, self.mark)

    async def end(self, *, gently: bool) -> list[int]:
        """Ends the whole tree. Returns the ids of any that cannot be killed."""
        grace_s = _TERMINATE_GRACE_S if gently else 0
        left = await asyncio.to_thread(processes.end_marked, processes.ENGINE_MARK, self.mark, grace_s=grace_s)
        if self._child:
            self._child.poll()  # reaps it
        self.socket.unlink(missing_ok=True)
        return sorted(process.pid for process in left)

    def last_lines(self) -> tuple[str, ...]:
        with suppress(OSError), self.log.open("rb") as log:
            log.seek(max(0, self.log.stat().st_size - 32_768))
            lines = [line.rstrip()[:300] for line in log.read().decode(errors="replace").splitlines()]
            return tuple(filter(None, lines))[-_LAST_LINES:]
        return ()

    def trim_log(self) -> None:
        with suppress(OSError):
            if self.log.stat().st_size > _LONGEST_LOG_BYTES:
                os.truncate(self.log, 0)  # the engine appends, so it carries on from the new end
