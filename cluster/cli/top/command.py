"""slotbook top"""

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
from cluster.cli.top.screen import Screen, heading, table
from cluster.cli.top.watch import Watch
from cluster.common.clock import utc_now
from cluster.common.errors import SlotbookError

_REDRAW_EVERY_S = 0.5


def run(interval_s: float) -> None:
    watch, console = Watch(), Console()
    if sys.stdout.isatty() and console.is_terminal and not console.is_dumb_terminal:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the terminal is put back
        with suppress(KeyboardInterrupt):
            _show_live(watch, console, interval_s)
    else:
        _print_once(watch, interval_s)


def _show_live(watch: Watch, console: Console, interval_s: float) -> None:
    # On a thread, so that the keys work while a server is slow to answer.
    stop, screen = threading.Event(), Screen()
    (looking := threading.Thread(target=watch.keep_looking, args=(interval_s, stop), daemon=True)).start()
    try:
        with keyboard() as read_keys, console.screen() as whole:
            while looking.is_alive():
                shown = panes(watch.sight, watch.log, watch.sight.at if watch.problem else utc_now())
                whole.update(screen.draw(_heading(watch), shown, *console.size))
                for key in read_keys(_REDRAW_EVERY_S):
                    if key == "quit":
                        return
                    screen.press(key, shown)
    finally:
        stop.set()
    raise SlotbookError(f"{watch.url} gave an answer that this release cannot read.")


def _print_once(watch: Watch, interval_s: float) -> None:
    """With every row and column. It looks twice, since a speed is a difference."""
    if not watch.sight.is_tenant:
        time.sleep(interval_s)
        watch.look()
    if watch.problem:
        raise SlotbookError(watch.problem)
    tables = (table(pane) for pane in panes(watch.sight, watch.log, watch.sight.at))
    lines = [*_heading(watch), *(line for rows in tables for line in (Text(), *rows))]
    say("\n".join(line.plain.rstrip() for line in lines))


def _heading(watch: Watch) -> list[Text]:
    title = f"Slotbook at {watch.url}, as of {watch.sight.at.astimezone():%H:%M:%S}"
    return heading(title, summary(watch.sight), watch.problem and f"Trying again. {watch.problem}")
