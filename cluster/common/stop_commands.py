"""Runs workspaces' stop commands, which remove what no signal reaches, such as a container.

Each is saved before its workspace starts, and removed once it has run. So the reaper, or else the next start, runs
those that no owner lived to run.
"""

import json
import subprocess
from contextlib import suppress
from pathlib import Path

from cluster.common import processes
from cluster.common.logged_command import LoggedCommand

_ENDS_WITHIN_S = 30


def run_stop_command(file: Path) -> None:
    """Runs the saved command, if there is one."""
    with suppress(FileNotFoundError, ValueError):
        command = LoggedCommand(**json.loads(file.read_bytes()))
        with command.start() as process:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_ENDS_WITHIN_S)
            processes.end_marked(processes.WORKSPACE_MARK, command.marks[processes.WORKSPACE_MARK], grace_s=0)
    file.unlink(missing_ok=True)


def run_stop_commands(folder: Path) -> None:
    for file in folder.glob("*.stop"):
        run_stop_command(file)
