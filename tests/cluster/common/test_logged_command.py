"""A logged command, whatever the signals of the process that starts it."""

import signal
import sys

from cluster.common.logged_command import LoggedCommand


def test_it_can_be_interrupted_although_ray_blocks_sigint_and_a_shell_ignores_it(tmp_path):
    arguments = [sys.executable, "-S", "-c", "import signal; signal.raise_signal(signal.SIGINT)"]
    command = LoggedCommand(arguments, {"HOME": str(tmp_path)}, {}, str(tmp_path / "log"), str(tmp_path / "exit"))
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        command.start().wait()
    finally:
        signal.signal(signal.SIGINT, handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    assert "KeyboardInterrupt" in (tmp_path / "log").read_text()
