"""python -m tests.console.large

How long the pages take with 500 devices and a month of bookings. The server shares this process, and runs no engine.
"""

import asyncio
import statistics
import tempfile
import time
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from playwright.sync_api import sync_playwright

from cluster.common.paths import Paths
from cluster.protocol.engines import DeviceStatus
from tests.console import month
from tests.console.browser import Console, launch
from tests.console.fleet import Fleet
from tests.support.standalone import OPERATOR_KEY

DEVICES = month.devices(nodes=63, each=8)[:500]
TURNS = 5


class IdleOwner:
    """Reports a device that is ready and runs no engine."""

    def __init__(self, device):
        self._status = DeviceStatus(device)

    async def report(self, now):
        return self._status

    async def until_changed(self):
        await asyncio.Future()

    async def close(self):
        pass


class LargeFleet(Fleet):
    """Has one gateway and only idle devices, so that hundreds of them fit in one process."""

    def _owner(self, device, paths, cache):
        return IdleOwner(device)

    def _gateways(self, ledger, nodes):
        return super()._gateways(ledger, nodes[:1])


@contextmanager
def large_fleet(days):
    """Yields a server with bookings on these days from today. Today and tomorrow stay free, so that none starts."""
    with tempfile.TemporaryDirectory() as folder:
        paths, sample = Paths(Path(folder), Path(folder) / "cache"), month.Month(DEVICES, datetime.now(UTC))
        sample.book((day for day in days if day not in (0, 1)), traffic=False).write(paths)
        with LargeFleet(paths, DEVICES, **month.config(warm=False)) as server:
            server.bookings = sample.bookings
            yield server


def scroll_to(console, row):
    """Scrolls the calendar to a row, and returns once its device is drawn."""
    console.page.locator(".grid").evaluate("(grid, row) => grid.scrollTo(0, 48 * row)", row)
    node = sorted(device.node for device in DEVICES)[row]
    console.page.locator(f".row[aria-label^={node}]").first.wait_for()


def report(console, name, act):
    """Prints the time from an action until the frame after its result."""
    times_s, tools = [], console.context.new_cdp_session(console.page)
    tools.send("Performance.enable", {"timeDomain": "threadTicks"})
    for turn in range(TURNS):
        began_s = time.perf_counter()
        act(turn)
        console.page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
        times_s.append(time.perf_counter() - began_s)
    elements = console.page.evaluate("document.querySelectorAll('*').length")
    spent = {metric["name"]: metric["value"] / TURNS for metric in tools.send("Performance.getMetrics")["metrics"]}
    tools.detach()
    print(
        f"{name}: median {statistics.median(times_s):.2f} s, slowest {max(times_s):.2f} s; {elements} elements, and "
        f"{spent['TaskDuration']:.2f} s of the page's CPU"
    )


def main():
    with large_fleet(range(-7, 25)) as server, sync_playwright() as playwright, launch(playwright) as browser:
        print(f"{len(DEVICES)} devices, {server.bookings} bookings")
        first = (datetime.now(UTC) - 7 * month.DAY).date()
        console = Console(browser, server).sign_in(OPERATOR_KEY, "limits")
        calendars = [f"calendar?span={span}&day={first}" for span in ("day", "week", "month")]
        for at in ("bookings?", "usage?", "devices?", "models?", "tenants?", "earnings?", "audit?", *calendars):
            report(console, at, lambda turn, at=at: console.go(f"{at}&turn={turn}"))
        report(console, "a leap to other rows of the month", lambda turn: scroll_to(console, 90 * (turn + 1)))
        assert console.faults == []


if __name__ == "__main__":
    main()
