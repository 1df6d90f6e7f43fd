"""The pages stay small with 500 devices. These tests count what keeps them quick, and large.py times them."""

import re
from datetime import UTC, datetime

import pytest
from playwright.sync_api import expect

from tests.console import month
from tests.console.browser import NARROW
from tests.console.large import DEVICES, large_fleet, scroll_to
from tests.support.standalone import OPERATOR_KEY


@pytest.fixture(scope="module")
def large():
    with large_fleet([-1, 3]) as server:
        yield server


def test_the_calendar_fetches_and_draws_only_the_rows_near_those_in_view(visit, large):
    console = visit(large).sign_in(OPERATOR_KEY, f"calendar?span=month&day={(datetime.now(UTC) - month.DAY).date()}")
    rows = console.page.locator(".row")
    expect(console.page.locator(".ruler")).to_contain_text("500 devices")
    assert rows.count() <= 30 <= console.page.locator(".claim").count()

    scroll_to(console, 499)
    expect(rows.last).to_be_in_viewport()
    assert rows.count() <= 30
    assert {re.search(r"offset=(\d+)", asked)[1] for asked in console.requests if "/calendar?" in asked} == {"0", "480"}

    console.page.get_by_role("searchbox").fill(DEVICES[250].id[:12])
    expect(rows).to_have_count(1)
    expect(rows).to_have_accessible_name(f"{DEVICES[250].node} {DEVICES[250].id[:12]}")


def test_long_lists_come_a_part_at_a_time(visit, large):
    console = visit(large).sign_in(OPERATOR_KEY, "devices")
    for at, shown in (("devices?", 80), ("earnings", 50), ("bookings", 50), ("audit", 50)):
        expect(console.go(at).page.locator("tbody tr")).to_have_count(shown)
    first = console.go("earnings").page.locator("tbody tr").first.inner_text()
    report = large.api.get("/api/v1/earnings").json()
    expect(console.stat("Earned")).to_have_text(f"{report['earned_nanos'] / 1e9:,.2f}")
    assert first.split()[-1] == f"{report['groups'][0]['earned_nanos'] / 1e9:.2f}"
    console.press("Next page")
    expect(console.page.locator("tbody tr").first).not_to_have_text(first, use_inner_text=True)


def test_maintenance_takes_a_devices_id_as_the_pages_shorten_it(visit, large):
    console = visit(large).sign_in(OPERATOR_KEY, "devices")
    console.press("Plan maintenance")
    console.submit("Review", devices=f"{DEVICES[0].id[:12]}, node-02")
    expect(console.dialog).to_contain_text("Take 9 devices out of service?")


def test_no_page_is_wider_than_a_phone(visit, large):
    console = visit(large, viewport=NARROW).sign_in(OPERATOR_KEY, "limits?")
    (booking,) = large.api.get("/api/v1/bookings", params={"live": True, "limit": 1}).json()["data"]
    links = console.page.get_by_role("navigation").get_by_role("link")
    pages = [*(link.get_attribute("href")[2:] for link in links.all()), f"bookings/{booking['id']}"]
    too_wide = """[document.documentElement, ...document.querySelectorAll(".card, .table, dialog")]
        .filter((part) => part.scrollWidth > part.clientWidth).map((part) => part.className || part.nodeName)"""
    assert {at: parts for at in pages if (parts := console.go(at).page.evaluate(too_wide))} == {}
    console.go("calendar").press("New booking")
    expect(console.dialog.get_by_role("alert")).to_have_text("Choose the tenant that pays.")
    console.fill(tenant="search")
    expect(console.dialog.locator(".price")).to_be_visible()
    assert console.page.evaluate(too_wide) == []


def test_a_tap_books_the_device_of_its_row(visit, large):
    console = visit(large, viewport=NARROW, has_touch=True)
    console.sign_in(month.key_of("search"), f"calendar?day={(datetime.now(UTC) + 5 * month.DAY).date()}")
    row = console.page.locator(".row").nth(6)
    row.locator(".track").tap()
    console.submit("Book", model="qwen3-32b")
    expect(row.get_by_role("button", name="qwen3-32b")).to_be_visible()
