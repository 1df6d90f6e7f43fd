"""Runs a program in a real pseudo-terminal, and reads its screen through a terminal emulator."""

import fcntl
import os
import select
import struct
import subprocess
import termios
import time

import pyte

from tests.support.waiting import PATIENCE_S


class Terminal:
    def __init__(self, command, env, columns=120, lines=40):
        self._master, self._slave = os.openpty()
        self.screen, self.raw = pyte.Screen(columns, lines), b""
        self._stream = pyte.ByteStream(self.screen)
        self.resize(columns, lines)
        self.modes_before = self.modes
        env = {name: value for name, value in env.items() if name not in ("COLUMNS", "LINES", "NO_COLOR")}
        # setsid makes it the controlling terminal, so that Ctrl+C is a signal.
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *command],
            env=env | {"TERM": "xterm-256color", "LC_ALL": "C.UTF-8"},
            **dict.fromkeys(("stdin", "stdout", "stderr"), self._slave),
        )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.wait()
        os.close(self._master)
        os.close(self._slave)

    @property
    def modes(self):
        return termios.tcgetattr(self._slave)

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self.screen.display)

    def resize(self, columns, lines):
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("HHHH", lines, columns, 0, 0))
        self.screen.resize(lines, columns)

    def type(self, keys):
        os.write(self._master, keys.encode())

    def until(self, condition):
        """Returns the screen's text once the condition holds for it."""
        deadline = time.monotonic() + PATIENCE_S
        while True:
            self._read()
            if condition(self.text):
                return self.text
            assert time.monotonic() < deadline, f"never shown:\n{self.text}"

    def shows(self, *texts):
        return self.until(lambda shown: all(text in shown for text in texts))

    def exit_status(self):
        self.until(lambda _: self.process.poll() is not None)
        self._read()
        return self.process.returncode

    def _read(self):
        while select.select([self._master], [], [], 0.05)[0]:
            self.raw += (more := os.read(self._master, 1 << 16))
            self._stream.feed(more)
