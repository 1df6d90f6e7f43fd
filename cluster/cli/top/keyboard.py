"""Reads keys as they are pressed, without Enter and without an echo."""

import os
import re
import select
import sys
import termios
import time
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_KEYS = {
    **{b"q": "quit", b"\t": "tab", b"k": "up", b"j": "down", b" ": "page down"},
    **{b"\x1b[A": "up", b"\x1bOA": "up", b"\x1b[B": "down", b"\x1bOB": "down"},
    **{b"\x1b[5~": "page up", b"\x1b[6~": "page down"},
}
_ONE_KEY = re.compile(rb"\x1b[\[O][0-9;]*[A-Za-z~]|.", re.DOTALL)
"""This matches one escape sequence or one byte."""


@contextmanager
def keyboard() -> Iterator[Callable[[float], list[str]]]:
    """Yields a function that waits for keys for at most the given seconds, and restores the terminal afterwards."""
    if not sys.stdin.isatty():
        yield _no_keys
        return
    before = termios.tcgetattr(sys.stdin)
    try:
        tty.setcbreak(sys.stdin)
        modes = termios.tcgetattr(sys.stdin)
        # Ctrl+Z is disabled, since it would leave the shell on this screen with no cursor.
        modes[tty.CC][termios.VSUSP] = 0
        termios.tcsetattr(sys.stdin, termios.TCSANOW, modes)
        yield _read_keys
    finally:
        with suppress(termios.error):  # The terminal may be gone.
            termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, before)


def _read_keys(timeout_s: float) -> list[str]:
    """Returns the names of the keys that were pressed. The end of the input counts as "quit"."""
    if not select.select([sys.stdin], [], [], timeout_s)[0]:
        return []
    typed = os.read(sys.stdin.fileno(), 1024)
    return [_KEYS[key] for key in _ONE_KEY.findall(typed) if key in _KEYS] if typed else ["quit"]


def _no_keys(timeout_s: float) -> list[str]:
    time.sleep(timeout_s)
    return []
