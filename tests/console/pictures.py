"""python -m tests.console.pictures [FOLDER]

Makes docs/console.png from sample data on simulated devices. Given a folder, it also puts every page there.
The pages use the font Inter where it is installed (Debian's fonts-inter).
"""

import sys
import tempfile
from contextlib import contextmanager
from datetime import datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

from playwright.sync_api import sync_playwright

from cluster.common.paths import Paths
from tests.console import month
from tests.console.browser import NARROW, Console, launch
from tests.console.fleet import Fleet
from tests.support.standalone import OPERATOR_KEY
from tests.support.waiting import until

PICTURE = Path(__file__).parents[2] / "docs/console.png"
ZONES = ["Europe/Berlin", "America/New_York", "America/Los_Angeles", "Pacific/Honolulu", "Australia/Sydney"]
ZONES += ["Pacific/Auckland", "Asia/Singapore", "Asia/Kolkata", "Asia/Dubai", "America/Sao_Paulo"]
TENANTS_PAGES = ["calendar", "calendar?span=week", "bookings", "usage", "usage?by=key", "keys"]
OPERATORS_PAGES = ["calendar", "calendar?span=month", "devices", "models", "tenants", "limits", "earnings", "audit"]


def early_afternoon():
    """Returns the present moment in a time zone where it is early afternoon."""
    return min((datetime.now(ZoneInfo(zone)) for zone in ZONES), key=lambda now: abs(now.hour - 13))


@contextmanager
def sample_fleet(now):
    with tempfile.TemporaryDirectory() as folder:
        paths, devices = Paths(Path(folder), Path(folder) / "cache"), month.devices(nodes=3, each=4)
        month.Month(devices, now).book(range(-29, 20), traffic=True).add_spot_traffic().write(paths)
        with Fleet(paths, devices, **month.config(warm=True)) as server:
            api, start = server.api, now.replace(hour=20, minute=0, second=0, microsecond=0)
            repair = {"devices": [devices[-1].id], "start": start.isoformat(), "duration": "3h", "reason": "New fan"}
            api.post("/api/v1/maintenance", json=repair).raise_for_status()
            api.patch("/api/v1/tenants/analytics", json={"monthly_budget": "3000"}).raise_for_status()
            api.patch("/api/v1/tenants/search", json={"weight": 2}).raise_for_status()
            api.post("/api/v1/tenants/support/credits", json={"amount": "500"}).raise_for_status()
            api.patch("/api/v1/capacity", json={"longest_booking": "14d"}).raise_for_status()
            until(lambda: server.engines(month.SHARED) and not api.get("/api/v1/delays").json()["data"])
            yield server


def drag_over_free_time(console):
    """Drags toward the end of the row that has most of the evening free, and keeps the button down."""
    tracks = console.page.locator(".row .track").all()[:8]
    taken_to = [max(b["x"] + b["width"] for b in (c.bounding_box() for c in t.locator(".claim").all())) for t in tracks]
    box, left = tracks[taken_to.index(min(taken_to))].bounding_box(), min(taken_to)
    hour, y = box["width"] / 24, box["y"] + box["height"] / 2
    console.page.mouse.move(left + 1.05 * hour, y)
    console.page.mouse.down()
    console.page.mouse.move(left + 4.45 * hour, y)


def for_the_readme(console):
    drag_over_free_time(console.sign_in(OPERATOR_KEY, "calendar"))
    console.page.screenshot(path=PICTURE)


def every_page(server, now, visit, folder):
    soon = {"tenant": "search", "starts_before": (now + timedelta(seconds=1)).isoformat()}
    active = {b["kind"]: b["id"] for b in server.api.get("/api/v1/bookings", params=soon).json()["data"]}
    tenants_pages = [*TENANTS_PAGES, *(f"bookings/{booking}" for booking in active.values())]
    people = [("tenant", month.key_of("search"), tenants_pages), ("operator", OPERATOR_KEY, OPERATORS_PAGES)]
    for look, options in {"wide": {}, "narrow": {"viewport": NARROW}, "dark": {"color_scheme": "dark"}}.items():
        for role, key, pages in people:
            console = visit(**options).sign_in(key, "keys?")
            for number, at in enumerate(pages):
                name = f"{look}-{role}-{number}-{at.replace('?', '/').partition('/')[0]}.png"
                console.go(at).page.screenshot(path=folder / name, full_page=True)
            console.go("calendar").press("New booking")
            console.fill(**{"tenant": "search"} if role == "operator" else {})
            console.fill(kind="seat", model=month.SHARED, start=f"{now.date() + timedelta(days=1)}T10:00")
            console.dialog.locator(".preview:not([aria-busy])").wait_for()
            console.page.screenshot(path=folder / f"{look}-{role}-form.png")
            console.page.keyboard.press("Escape")
            console.refusals_expected.add(401)
            console.press("Sign out")
            console.page.get_by_role("button", name="Sign in").wait_for()
            console.page.screenshot(path=folder / f"{look}-sign-in.png")
            assert not console.faults, console.faults
            console.context.close()


def main(folder=None):
    now = early_afternoon()
    with sample_fleet(now) as server, sync_playwright() as playwright, launch(playwright) as browser:

        def visit(**options):
            return Console(browser, server, timezone_id=now.tzinfo.key, **options)

        for_the_readme(visit(viewport={"width": 1360, "height": 876}, locale="en-US"))
        if folder:
            every_page(server, now, visit, Path(folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
