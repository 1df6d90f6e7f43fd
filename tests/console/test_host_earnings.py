"""The operator reads a host's statement, records a payout and reverses it."""

import asyncio
import csv
from concurrent.futures import ThreadPoolExecutor

from playwright.sync_api import expect

from cluster.common.clock import utc_now
from tests.console.fleet import Fleet
from tests.support.builders import gpu, run
from tests.support.standalone import OPERATOR_KEY
from tests.support.world import AS_OPERATOR, World


async def earn(paths):
    world = World(paths, devices=())
    world.clock.now = utc_now()
    await (await world.open()).services.hosts.add(AS_OPERATOR, "home", share_percent=50)
    world.devices.append(gpu("b", node="home"))
    await world.look()
    await world.ship(run(replica="m@b", nanos=8 * 10**9, at=world.clock()))


def test_a_payout_is_recorded_and_reversed(visit, paths):
    with ThreadPoolExecutor(1) as thread:  # Playwright has this thread's event loop.
        thread.submit(asyncio.run, earn(paths)).result()
    with Fleet(paths, [gpu("a")]) as server:
        console = visit(server).sign_in(OPERATOR_KEY, "earnings")
        expect(console.card("By host").locator("td")).to_have_text(["home", "4.00", "0.00", "4.00"])
        console.page.get_by_role("link", name="home").click()
        expect(console.card("What home earned")).to_contain_text("8.0050%4.00")
        console.press("Record a payout")
        console.submit("Record", amount="1.50", reference="The <i>first</i>")
        expect(console.row("The <i>first</i>")).to_contain_text("1.50")
        assert [float(row["amount"]) for row in csv.DictReader(console.download(console.page).splitlines())] == [
            4,
            -1.5,
        ]
        console.press("Reverse")
        console.submit("Reverse")
        expect(console.row("Reversal")).to_contain_text("-1.50")
        expect(console.page.get_by_role("button", name="Reverse")).to_have_count(0)
