"""Supervises one node's part of a workspace: starts it once, watches it, and stops it when its booking is over."""

import asyncio
import logging
import secrets
import subprocess
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any, Protocol

from pydantic import TypeAdapter

from cluster.common import files, processes
from cluster.common.clock import Clock
from cluster.common.errors import SlotbookError, explain
from cluster.common.event_loop import within
from cluster.common.logged_command import log_end, remove_log
from cluster.common.paths import Paths
from cluster.common.ports import PortClaims
from cluster.common.stop_commands import run_stop_command
from cluster.protocol.allocation import Allocation
from cluster.protocol.devices import Device
from cluster.protocol.workspaces import WorkspaceHead, WorkspaceSpec, WorkspaceState, WorkspaceStatus
from cluster.runtime.workspace_launch import command_for, free_port, url_for

logger = logging.getLogger(__name__)

_POLL_S = 0.5
_ANSWER_WITHIN_S = 2
_MOST_LOGS = 100


class WorkspaceCalendar(Protocol):
    """The owner asks the ledger itself, so that an extension or a cancellation reaches it while no driver runs."""

    async def workspace_end(self, booking_id: str, revision: str, /) -> datetime | None: ...


@dataclass(frozen=True)
class WorkspaceContext:
    """What an owner must know in order to run workspaces."""

    ledger: WorkspaceCalendar | None = None
    host: str = "127.0.0.1"
    """Workspaces listen on this address, at which tenants and the other nodes reach this one."""


@dataclass
class WorkspaceRecord:
    """All that an owner needs to adopt a workspace. Its fields' names are those in the file."""

    status: WorkspaceStatus
    mark: str
    end: datetime
    """The ledger last gave this as the booking's end, which holds while the ledger does not answer."""
    pid: int | None = None


_RECORD = TypeAdapter(WorkspaceRecord)


class WorkspaceSupervisor:
    """Runs at most one workspace at a time for a device's owner, and adopts the one that an earlier owner left.

    A command that exits is not run again, since it may be a job that has finished.
    """

    def __init__(self, device: Device, paths: Paths, context: WorkspaceContext, clock: Clock) -> None:
        self._host, self._ledger, self._clock, self._logs = context.host, context.ledger, clock, paths.workspaces
        self._record_file = paths.run / "workspaces" / f"{device.id}.json"
        self._exit_file = paths.run / "workspaces" / f"{device.id}.exit"
        self._stop_file = paths.workspaces / f"{device.id}.stop"
        self._record: WorkspaceRecord | None = None
        self._child: subprocess.Popen[bytes] | None = None
        self._claims = PortClaims()
        self._is_dismissed = self._is_closed = False
        with suppress(FileNotFoundError):
            self._record = record = _RECORD.validate_json(self._record_file.read_bytes())
            for port in (record.status.port, record.status.head.port):
                self._claims.claim(self._host, port)
            self._task = asyncio.create_task(self._supervise(record))

    @property
    def status(self) -> WorkspaceStatus | None:
        return self._record.status if self._record else None

    def start(self, spec: WorkspaceSpec, allocation: Allocation | None) -> None:
        """Begins to run a workspace, unless one is here. One that joined an earlier start of its head is stopped.

        A call can arrive late, so it changes nothing once the device has left its booking, or runs another revision.
        """
        if not (allocation and allocation.is_ready_for(spec.booking)):
            return
        if status := self.status:
            self._is_dismissed |= spec.revision == status.revision and spec.head not in (None, status.head)
        elif not self._is_closed:
            host, devices = self._host, tuple(device.id for device in spec.devices)
            port = free_port(self._claims, host)
            head = spec.head or WorkspaceHead(host, free_port(self._claims, host), secrets.token_hex(24))
            status = WorkspaceStatus(
                spec.booking, spec.revision, devices, "starting", self._clock(), spec.grace, host, port, head
            )
            self._record, self._is_dismissed = WorkspaceRecord(status, secrets.token_hex(16), spec.end), False
            self._task = asyncio.create_task(self._supervise(self._record, spec))

    async def close(self) -> None:
        """Stops the workspace, and lets no other start."""
        self._is_dismissed = self._is_closed = True
        if self._record:
            await asyncio.shield(self._task)

    def read_log(self, booking_id: str, size: int) -> str:
        """Returns the end of the log of any workspace that has run on this node."""
        return log_end(self._log(booking_id), size).decode(errors="replace")

    async def _supervise(self, record: WorkspaceRecord, to_launch: WorkspaceSpec | None = None) -> None:
        while record.status.state != "stopping":
            has_answered = await self._ask_ledger(record)
            if self._is_dismissed or self._clock() >= record.end:
                break
            if to_launch and has_answered:  # Only the ledger knows that the booking was not cancelled meanwhile.
                self._launch(record, to_launch)
                to_launch = None
            if not to_launch and record.status.state in ("starting", "running"):
                await self._watch(record)
            await asyncio.sleep(_POLL_S)
        self._enter(record, "stopping")
        await self._end(record, (record.status.since + record.status.grace - self._clock()).total_seconds())
        self._claims.close()
        self._record = None
        self._record_file.unlink(missing_ok=True)

    async def _ask_ledger(self, record: WorkspaceRecord) -> bool:
        """Learns when the workspace must stop, or returns False if the ledger does not answer."""
        status = record.status
        if self._ledger:
            try:
                end = await within(_ANSWER_WITHIN_S, self._ledger.workspace_end(status.booking, status.revision))
            except (SlotbookError, TimeoutError):
                return False
            if end is None:
                self._is_dismissed = True
            elif end != record.end:
                record.end = end
                self._enter(record, status.state)
        return True

    def _launch(self, record: WorkspaceRecord, spec: WorkspaceSpec) -> None:
        config, log = spec.config, self._log(spec.booking)
        given = spec, record.status, record.mark, log, self._exit_file
        try:
            command = command_for((config.worker_command if spec.rank else None) or config.command, *given)
            self._prepare_log(log)
            self._exit_file.unlink(missing_ok=True)
            if config.stop_command:
                files.replace(self._stop_file, command_for(config.stop_command, *given).to_json())
            files.replace(self._record_file, _RECORD.dump_json(record))  # No process may bear a mark that is not saved.
            self._child = command.start()
            record.pid = self._child.pid
        except (SlotbookError, OSError) as error:
            logger.error("The workspace of booking %s did not start. %s", spec.booking, explain(error))
            cause = f"Slotbook could not start it: {error.strerror}." if isinstance(error, OSError) else str(error)
            self._enter(record, "failed", error=cause)
        else:
            url = url_for(spec, record.status, record.mark)
            self._enter(record, "starting" if url else "running", url=url)

    async def _watch(self, record: WorkspaceRecord) -> None:
        with suppress(OSError):  # A quiet workspace's log must not pass for an old one.
            self._log(record.status.booking).touch()
        if not self._is_alive(record) or self._exit_code() is not None:
            exit_code = self._exit_code()
            await self._end(record, record.status.grace.total_seconds())
            self._enter(record, "exited", exit_code=exit_code)
        elif record.status.state == "starting":
            with suppress(OSError):
                _, connection = await within(_POLL_S, asyncio.open_connection(record.status.host, record.status.port))
                connection.close()
                self._enter(record, "running")

    async def _end(self, record: WorkspaceRecord, grace_s: float) -> None:
        """Ends the marked processes. One that outlives SIGKILL keeps its memory, which is then seen not to be free."""
        await asyncio.to_thread(processes.end_marked, processes.WORKSPACE_MARK, record.mark, grace_s=grace_s)
        if self._child:
            self._child.poll()  # This reaps the child.
        try:
            await asyncio.to_thread(run_stop_command, self._stop_file)
        except OSError as error:
            logger.error("The stop command of booking %s did not run. %s", record.status.booking, explain(error))

    def _is_alive(self, record: WorkspaceRecord) -> bool:
        if self._child:
            return self._child.poll() is None
        return processes.is_running(record.pid, processes.WORKSPACE_MARK, record.mark)

    def _exit_code(self) -> int | None:
        with suppress(OSError, ValueError):
            return int(self._exit_file.read_text())
        return None

    def _log(self, booking_id: str) -> Path:
        return self._logs / f"{booking_id}.log"

    def _prepare_log(self, log: Path) -> None:
        self._logs.mkdir(parents=True, exist_ok=True, mode=0o700)
        log.touch()
        with suppress(FileNotFoundError):  # Another of the node's owners is at the same work.
            for old in sorted(self._logs.glob("*.log"), key=lambda one: one.stat().st_mtime)[:-_MOST_LOGS]:
                remove_log(old)

    def _enter(self, record: WorkspaceRecord, state: WorkspaceState, **changes: Any) -> None:
        since = record.status.since if state == record.status.state else self._clock()
        record.status = replace(record.status, state=state, since=since, **changes)
        with suppress(OSError):  # A full disk must not keep a workspace from stopping.
            files.replace(self._record_file, _RECORD.dump_json(record))


def end_recorded_workspaces(paths: Paths) -> None:
    """Kills the workspaces that are recorded in a run folder whose owners are gone."""
    for file in (paths.run / "workspaces").glob("*.json"):
        processes.end_marked(processes.WORKSPACE_MARK, _RECORD.validate_json(file.read_bytes()).mark, grace_s=0)
