"""Runs `top`. It redraws a terminal until the user quits, and prints everything once to a pipe."""

import signal
import sys
import threading
import time
from contextlib import suppress

from rich.console import Console
from rich.text import Text

from cluster.cli.output import say
from cluster.cli.top.keyboard import keyboard
from cluster.cli.top.panes import panes, summary
from cluster.cli.top.poller import Poller
from cluster.cli.top.screen import Screen, heading, table
from cluster.common.clock import utc_now
from cluster.common.errors import SlotbookError

_REDRAW_EVERY_S = 0.5


def run(interval_s: float) -> None:
    poller, console = Poller(), Console()
    if sys.stdout.isatty() and console.is_terminal and not console.is_dumb_terminal:
        # SIGTERM is handled as Ctrl+C is, so that the terminal is restored.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            _show_live(poller, console, interval_s)
    else:
        _print_once(poller, interval_s)


def _show_live(poller: Poller, console: Console, interval_s: float) -> None:
    # Polling runs on a thread, so that the keys work while a server is slow to answer.
    stop, screen = threading.Event(), Screen()
    (polling := threading.Thread(target=poller.keep_polling, args=(interval_s, stop), daemon=True)).start()
    try:
        with keyboard() as read_keys, console.screen() as display:
            while polling.is_alive():
                shown = panes(poller.snapshot, poller.log, poller.snapshot.at if poller.problem else utc_now())
                display.update(screen.draw(_heading(poller), shown, *console.size))
                for key in read_keys(_REDRAW_EVERY_S):
                    if key == "quit":
                        return
                    screen.press(key, shown)
    finally:
        stop.set()
    # The polling thread ends by itself only when an answer does not have the shape that it expects.
    raise SlotbookError(f"{poller.url} gave an answer that this release cannot read.")


def _print_once(poller: Poller, interval_s: float) -> None:
    """Prints every row and column. It polls twice, since a speed is the difference between two readings."""
    if not poller.snapshot.is_tenant:
        time.sleep(interval_s)
        poller.poll()
    if poller.problem:
        raise SlotbookError(poller.problem)
    tables = (table(pane) for pane in panes(poller.snapshot, poller.log, poller.snapshot.at))
    lines = [*_heading(poller), *(line for rows in tables for line in (Text(), *rows))]
    say("\n".join(line.plain.rstrip() for line in lines))


def _heading(poller: Poller) -> list[Text]:
    title = f"Slotbook at {poller.url}, as of {poller.snapshot.at.astimezone():%H:%M:%S}"
    return heading(title, summary(poller.snapshot), poller.problem and f"Trying again. {poller.problem}")
