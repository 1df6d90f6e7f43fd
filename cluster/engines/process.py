"""Runs one generation of an engine as a child process, and ends it with everything that it has started."""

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
from cluster.engines.adapter import EngineAdapter, EngineLaunch, gpu_environment, search_path
from cluster.engines.dialects.kv_metrics import parse_kv_metrics
from cluster.engines.start_failure import StartFailure, find_start_failure

_TERMINATE_GRACE_S = 5
_LONGEST_LOG_BYTES = 16 * MIB
_LAST_LINES = 12


@dataclass
class EngineProcess:
    """An engine's process. Its fields are saved in the engine's record, so that a restarted owner can find it again."""

    socket: Path
    log: Path
    mark: str = field(default_factory=lambda: secrets.token_hex(16))
    """The process and all its descendants have this value in their environment."""
    pid: int | None = None

    def __post_init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self._is_explained = False

    def start(self, adapter: EngineAdapter, launch: EngineLaunch) -> None:
        """Starts the process with its output in the log, and keeps the last generation's log beside that."""
        # Ray gives its workers one OpenMP thread, which is too few for an engine. An engine must not have Ray's token,
        # the bucket's keys, the operator's key or the token that rents machines either.
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("RAY_", "AWS_", "SLOTBOOK_ADMIN_KEY", "HF_JOBS_")) and name != "OMP_NUM_THREADS"
        }
        inherited["PATH"] = search_path(launch.program)
        environment = inherited | dict(adapter.environment(launch.spec)) | launch.spec.model.engine_env
        environment |= gpu_environment(launch.spec.devices) | processes.mark(processes.ENGINE_MARK, self.mark)
        self.socket.parent.mkdir(parents=True, exist_ok=True)
        self.socket.unlink(missing_ok=True)
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            self.log.replace(self.log.with_suffix(".previous.log"))
        with self.log.open("ab") as log:
            # In a session of its own it outlives a crash of its owner, which then adopts it.
            self._child = subprocess.Popen(
                adapter.command(launch),
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.pid = self._child.pid

    def is_alive(self) -> bool:
        """Says whether the process runs. An adopted one must match by its mark too, as ids are reused."""
        if self._child:
            return self._child.poll() is None
        return processes.is_running(self.pid, processes.ENGINE_MARK, self.mark)

    @property
    def exit_code(self) -> int | None:
        """The code is negative for a signal. It is None for an adopted process, since only the parent learns it."""
        return self._child.poll() if self._child else None

    def how_it_ended(self) -> str:
        """Returns words that can follow the engine's name in a message."""
        code = self.exit_code
        if code is None:
            return "ended"
        return f"exited with code {code}" if code >= 0 else f"was ended by a signal ({signal.strsignal(-code)})"

    async def is_healthy(self, timeout_s: float) -> bool:
        return await self.call("GET", "/health", timeout_s) is None

    async def call(self, method: str, path: str, timeout_s: float, body: object = None) -> str | None:
        """Makes a request of the engine. It returns None, or words that say how that failed and can follow "it"."""
        try:
            async with self._session(timeout_s) as session, session.request(method, path, json=body) as answer:
                return None if answer.ok else f"answered {answer.status}: {(await answer.text(errors='replace'))[:400]}"
        except TimeoutError:
            return f"gave no answer in {timeout_s:g} s"
        except (aiohttp.ClientError, OSError) as error:
            return f"could not be reached ({type(error).__name__})"

    async def read_kv_tokens(self, timeout_s: float) -> int | None:
        """Returns the size of the KV cache, if the engine's metrics give it."""
        with suppress(aiohttp.ClientError, OSError):
            async with self._session(timeout_s) as session, session.get("/metrics") as answer:
                return parse_kv_metrics(await answer.read()).tokens
        return None

    def _session(self, timeout_s: float) -> aiohttp.ClientSession:
        connector = aiohttp.UnixConnector(str(self.socket))
        return aiohttp.ClientSession("http://engine", connector=connector, timeout=aiohttp.ClientTimeout(timeout_s))

    def tree(self) -> set[psutil.Process]:
        """Returns the living processes of this generation."""
        return processes.marked(processes.ENGINE_MARK, self.mark)

    async def end(self, *, gently: bool) -> list[int]:
        """Ends all the engine's processes, `gently` by asking first, and returns the ids of any that survive."""
        grace_s = _TERMINATE_GRACE_S if gently else 0
        left = await asyncio.to_thread(processes.end_marked, processes.ENGINE_MARK, self.mark, grace_s=grace_s)
        if self._child:
            self._child.poll()  # This reaps the child.
        self.socket.unlink(missing_ok=True)
        return sorted(process.pid for process in left)

    def last_lines(self) -> tuple[str, ...]:
        """Returns the end of the log, which usually says why the engine failed, unless a root cause was found."""
        if self._is_explained:
            return ()
        lines = (line.rstrip()[:300] for line in self._log_end(32_768).splitlines())
        return tuple(filter(None, lines))[-_LAST_LINES:]

    def read_start_failure(self) -> StartFailure:
        failure = find_start_failure(self._log_end(MIB))
        self._is_explained = bool(failure.cause)
        return failure

    def _log_end(self, size: int) -> str:
        with suppress(OSError), self.log.open("rb") as log:
            log.seek(max(0, self.log.stat().st_size - size))
            return log.read(size).decode(errors="replace")
        return ""

    def trim_log(self) -> None:
        """Empties the log once it is too large."""
        with suppress(OSError):
            if self.log.stat().st_size > _LONGEST_LOG_BYTES:
                os.truncate(self.log, 0)  # The engine appends, so it carries on from the new end.
