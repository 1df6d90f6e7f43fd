"""Keys as they are pressed, without Enter and without an echo."""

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


@contextmanager
def keyboard() -> Iterator[Callable[[float], list[str]]]:
    """Gives a function that waits for keys, for at most so many seconds."""
    if not sys.stdin.isatty():
        yield _no_keys
        return
    before = termios.tcgetattr(sys.stdin)
    try:
        tty.setcbreak(sys.stdin)
        modes = termios.tcgetattr(sys.stdin)
        modes[tty.CC][termios.VSUSP] = 0  # Ctrl+Z would leave the shell on this screen, with no cursor
        termios.tcsetattr(sys.stdin, termios.TCSANOW, modes)
        yield _keys
    finally:
        with suppress(termios.error):  # the terminal may be gone
            termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, before)


def _keys(within_s: float) -> list[str]:
    if not select.select([sys.stdin], [], [], within_s)[0]:
        return []
    typed = os.read(sys.stdin.fileno(), 1024)
    return [_KEYS[key] for key in _ONE_KEY.findall(typed) if key in _KEYS] if typed else ["quit"]


def _no_keys(within_s: float) -> list[str]:
    time.sleep(within_s)
    return []
