"""The longest names that the API takes, with nowhere to break them, push no page or dialog out of shape."""

from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

from cluster.common.paths import Paths
from tests.console.browser import DESKTOP, NARROW
from tests.console.fleet import Fleet
from tests.support.builders import gpu, model
from tests.support.server import Tenant
from tests.support.standalone import OPERATOR_KEY
from tests.support.waiting import until

MODEL, TENANT, KEY, NODE, TYPE = "m" * 128, "t" * 64, "k" * 64, "n" * 63, "T" * 60
TOO_WIDE = """[document.documentElement, ...document.querySelectorAll(".card, .table, .notice, .toast, dialog")]
    .filter((part) => part.scrollWidth > part.clientWidth).map((part) => part.className || part.nodeName)"""


@pytest.fixture(scope="module")
def named(tmp_path_factory):
    folder, prices = tmp_path_factory.mktemp("names"), {"input_mtok": "1", "output_mtok": "2"}
    devices, models = [gpu("a", NODE, type=TYPE)], [model(MODEL, prices=prices)]
    with Fleet(Paths(folder, folder / "cache"), devices, models=models, prices={"gpu_hour": "2"}) as server:
        server.api.post("/api/v1/tenants", json={"name": TENANT, "credit": "100"}).raise_for_status()
        key = server.api.post(f"/api/v1/tenants/{TENANT}/keys", json={"name": KEY, "models": [MODEL]}).json()["key"]
        tenant, later = Tenant(server, TENANT, key), (datetime.now(UTC) + timedelta(days=1)).isoformat()
        until(lambda: tenant.chat(MODEL).is_success)
        booking = tenant.ask_to_book(MODEL, start=later).raise_for_status().json()
        window = {"devices": [NODE], "start": later, "duration": "1h", "reason": "r" * 200}
        server.api.post("/api/v1/maintenance", json=window).raise_for_status()
        yield server, key, booking["id"]


@pytest.mark.parametrize("viewport", [DESKTOP, NARROW], ids=["desktop", "phone"])
def test_nothing_is_wider_than_its_place(visit, named, viewport):
    server, key, booking = named
    found = {}

    def measure(console, name):
        if parts := console.page.evaluate(TOO_WIDE):
            found[name] = parts

    operator = visit(server, viewport=viewport).sign_in(OPERATOR_KEY, "limits?")
    pages = [
        link.get_attribute("href")[2:] for link in operator.page.get_by_role("navigation").get_by_role("link").all()
    ]
    for at in [*pages, f"keys?tenant={TENANT}", "usage?by=key"]:
        measure(operator.go(at), at)
    measure(visit(server, viewport=viewport).sign_in(key, f"bookings/{booking}"), "a booking")
    for at, button in (
        ("bookings", "New booking"),
        ("bookings?", "Cancel"),
        ("devices", "Drain"),
        ("tenants", "Settings"),
    ):
        operator.go(at).press(button)
        expect(operator.dialog).to_be_visible()
        expect(operator.dialog.locator(".preview[aria-busy]")).to_have_count(0)
        measure(operator, button)
    assert found == {}
