"""A tenant starts a workspace on its bare GPUs, reads its log, and restarts and stops it."""

import pytest
from playwright.sync_api import expect

from tests.console.browser import HOST
from tests.support.builders import gpu
from tests.support.standalone import Standalone
from tests.support.workspaces import python

SERVER = """
import socket, sys, time
print("\\x1b[32mHello\\x1b[0m", sys.argv[2], "\\n 1%\\r99%")
listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
time.sleep(600)
"""
MARKUP = "<img src=x>"


@pytest.fixture
def server(paths):
    """A test names it first, so that it outlasts the pages that poll it."""
    parameters = {"who": {"pattern": ".+", "description": "Whom to greet"}, "size": {"choices": ["small", "large"]}}
    greeter = python("greeter", SERVER, "{port}", "{who}", url=f"http://{HOST}:{{port}}", parameters=parameters)
    with Standalone(paths, [gpu("a")], workspaces=[greeter]) as server:
        yield server


def test_a_new_booking_comes_with_its_workspace(server, console, tenant):
    console.sign_in(tenant.key, "bookings").page.get_by_role("button", name="New booking").first.click()
    console.dialog.get_by_label("Workspace").select_option("greeter")
    console.dialog.get_by_label("who", exact=True).fill("Ann")
    console.submit("Book")
    expect(console.card("Workspace").get_by_label("Log")).to_contain_text("Hello Ann")


def test_a_tenant_starts_restarts_and_stops_a_workspace(server, console, operator, tenant):
    booking = tenant.http.post("/api/v1/bookings", json={"kind": "bare", "gpus": 1, "duration": "1h"}).json()["id"]
    card = console.sign_in(tenant.key, f"bookings/{booking}").card("Workspace")
    console.press("Start a workspace")
    console.dialog.get_by_label("who", exact=True).fill(MARKUP)
    console.dialog.get_by_label("size").select_option("large")
    console.submit("Start")
    expect(card.locator(".badge")).to_have_text("running")
    expect(card.get_by_label("Log")).to_have_text(f"Hello {MARKUP} 99%")
    view = tenant.http.get(f"/api/v1/bookings/{booking}/workspace").json()
    assert view["parameters"] == {"who": MARKUP, "size": "large"}
    expect(card.get_by_role("link")).to_have_attribute("href", view["url"])
    expect(card).to_contain_text(view["secret"])

    as_operator = operator(f"bookings/{booking}").card("Workspace")
    expect(as_operator).to_contain_text("private window")
    expect(as_operator.get_by_role("link")).to_have_count(0)

    console.press("Restart")
    console.submit("Restart")
    expect(card.get_by_label("Log")).to_have_text(f"Hello {MARKUP} 99% " * 2)
    expect(card).not_to_contain_text(view["secret"])
    console.press("Stop")
    console.submit("Stop")
    expect(card.locator(".badge")).to_have_text("stopped")
