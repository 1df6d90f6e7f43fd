"""Runs a command, perhaps as another user, below a small process that keeps its output and its exit code.

That process outlives whoever started it. It bounds the log, and the command never holds the log's file. On Linux it
also adopts the command's orphans, so that a daemon which clears its environment still descends from a marked process.
It needs only the standard library, and is run by its path.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

_LOG_BYTES = 2 * 1024 * 1024
"""A log of this size takes the place of the one before it, and a new one begins."""
_PR_SET_CHILD_SUBREAPER = 36


@dataclass(frozen=True)
class LoggedCommand:
    arguments: list[str]
    environment: dict[str, str]
    """The command gets only these variables and `marks`, and runs in the folder that HOME names."""
    marks: dict[str, str]
    log: str
    exit_file: str
    user: int | None = None
    groups: list[int] | None = None
    """The user's own group comes first."""

    def to_json(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    def start(self) -> subprocess.Popen[bytes]:
        """The command travels through a pipe, so that nothing of a tenant's choosing affects the process above it."""
        parent = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__],
            env=self.marks,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        assert parent.stdin
        with parent.stdin:
            parent.stdin.write(self.to_json())
        return parent


def log_end(log: Path, size: int) -> bytes:
    """Returns at most the last `size` bytes of a command's output."""
    end = b""
    for part in (log, _previous(log)):
        with suppress(FileNotFoundError), part.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - size + len(end)))
            end = file.read(size - len(end)) + end
    return end


def remove_log(log: Path) -> None:
    log.unlink(missing_ok=True)
    _previous(log).unlink(missing_ok=True)


def _previous(log: Path) -> Path:
    return log.with_suffix(".previous")


def _append(log: Path, output: bytes) -> None:
    with suppress(OSError), log.open("ab") as file:  # On a full disk only the output is lost.
        file.write(output)
        if file.tell() >= _LOG_BYTES:
            log.replace(_previous(log))


def _keep_output(pipe: int, log: Path) -> None:
    while output := os.read(pipe, 65536):
        _append(log, output)


def _run(command: LoggedCommand) -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)  # It stays for the command's last words.
    # Ray blocks SIGINT, and a shell's `&` ignores it. A notebook that inherited either could never be interrupted.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    log, exit_file, (read_end, write_end) = Path(command.log), Path(command.exit_file), os.pipe()
    try:
        child = subprocess.Popen(
            command.arguments,
            env=command.environment | command.marks,
            stdin=subprocess.DEVNULL,
            stdout=write_end,
            stderr=write_end,
            user=command.user,
            group=command.groups[0] if command.groups else None,
            extra_groups=command.groups,
            start_new_session=True,
            # Unlike `cwd`, this comes after the change of user, and root often cannot enter a home on NFS.
            preexec_fn=partial(os.chdir, command.environment["HOME"]),
        )
    except (OSError, subprocess.SubprocessError) as error:
        cause = error.strerror if isinstance(error, OSError) else f"{command.environment['HOME']} cannot be entered"
        _append(log, f"Slotbook could not run {command.arguments[0]}: {cause}.\n".encode())
        exit_file.write_text("127")
        return
    os.close(write_end)
    (keeper := threading.Thread(target=_keep_output, args=(read_end, log), daemon=True)).start()
    with suppress(ChildProcessError):
        while True:
            pid, status = os.wait()
            if pid == child.pid:
                with suppress(OSError):
                    exit_file.write_text(str(os.waitstatus_to_exitcode(status)))
    keeper.join(5)


if __name__ == "__main__":
    _run(LoggedCommand(**json.load(sys.stdin.buffer)))
