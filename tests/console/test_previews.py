"""What the console shows is what happens."""

import re

import pytest
from playwright.sync_api import expect

from tests.console.test_booking import ask
from tests.console.test_calendar import DAY, THAT_DAY, at, book, bookings, track

CHANGED = "This has changed since it was shown"


@pytest.fixture
def set_limits(server):
    changed = {}

    def set_limits(**limits):
        changed.update(dict.fromkeys(limits))
        server.api.patch("/api/v1/capacity", json=limits).raise_for_status()

    yield set_limits
    server.api.patch("/api/v1/capacity", json=changed).raise_for_status()


def preview(console):
    return console.dialog.locator(".preview:not([aria-busy])")


def is_asked_again(console, button):
    console.refusals_expected.add(409)
    console.press(button, console.dialog)
    expect(console.dialog.get_by_role("alert").filter(has_text=CHANGED)).to_be_visible()


def test_a_quote_whose_terms_have_changed_is_asked_again(console, tenant, set_limits):
    console.sign_in(tenant.key, THAT_DAY).press("New booking")
    console.fill(start=f"{DAY}T08:00")
    expect(preview(console)).to_contain_text("only the time used is charged")
    set_limits(cancel_notice="1h", cancel_fee_percent=80)
    is_asked_again(console, "Book")
    expect(preview(console)).to_contain_text("free until 1h before the start, and then costs 80%")
    assert bookings(tenant) == []


def test_a_fee_that_rose_while_its_dialog_was_open_is_shown_before_it_is_charged(console, tenant, set_limits):
    set_limits(cancel_notice="30d", cancel_fee_percent=50)
    booking = book(tenant, at("10:00"), "1h")
    console.sign_in(tenant.key, "bookings").press("Cancel")
    expect(preview(console)).to_contain_text("Fee2.00")
    tenant.http.post(f"/api/v1/bookings/{booking['id']}/extend", json={"duration": "2h"}).raise_for_status()
    is_asked_again(console, "Cancel the booking")
    expect(preview(console)).to_contain_text("Fee6.00")
    console.submit("Cancel the booking")
    expect(console.toast).to_have_text("Cancelled. It cost 6.00.")


def test_a_booking_that_has_ended_meanwhile_is_not_said_to_be_cancelled(console, tenant):
    booking = book(tenant, at("10:00"))
    console.sign_in(tenant.key, "bookings").press("Cancel")
    expect(preview(console)).to_contain_text("This ends 1 booking")
    tenant.cancel(booking)
    is_asked_again(console, "Cancel the booking")
    expect(preview(console)).to_contain_text("It has ended already")
    expect(console.dialog.get_by_role("button", name="Cancel the booking")).to_be_disabled()
    expect(console.toast).to_have_count(0)


@pytest.mark.parametrize("button", ["Plan it", "Drain"])
def test_maintenance_and_a_drain_list_every_booking_and_are_checked_again(operator, server, tenant, button):
    book(tenant, at("10:00"), "1h", repeat={"days": "daily", "count": 12, "timezone": "UTC"})
    console = operator("devices")
    if button == "Drain":
        console.press("Drain", console.card("head"))
    else:
        console.press("Plan maintenance")
        console.submit("Review", devices="head", start=f"{DAY}T00:00", duration="14d")
    expect(preview(console)).to_contain_text(f"12 bookings of {tenant.name}")

    book(late := server.tenant(), at("15:00"))
    is_asked_again(console, button)
    expect(preview(console).get_by_role("listitem")).to_have_count(13)
    expect(preview(console)).to_contain_text(f"chat for {late.name}")
    assert not any(one["at_risk"] for one in server.api.get("/api/v1/bookings").json()["data"])


def test_a_changeover_is_drawn_before_its_booking(console, tenant):
    book(tenant, at("10:00"))
    console.sign_in(tenant.key, THAT_DAY)
    changeover, bar = (track(console).locator(part).bounding_box() for part in (".changeover", ".claim"))
    assert (changeover["width"] > 0, changeover["x"] + changeover["width"]) == (True, pytest.approx(bar["x"], abs=0.1))


def test_a_later_page_whose_bookings_have_ended_gives_way_to_the_first(console, tenant):
    book(tenant, at("10:00"), "1m", repeat={"days": "daily", "count": 51, "timezone": "UTC"})
    console.sign_in(tenant.key, "bookings").press("Next page")
    expect(console.row("chat")).to_have_count(1)
    console.press("Cancel")
    console.submit("Cancel the booking")
    expect(console.row("chat")).to_have_count(50)


def test_the_form_offers_only_what_can_be_booked(console, server, tenant):
    embedder = {"name": "embeds", "engine": "simulated", "task": "embed", "min_replicas": 0}
    server.api.post("/api/v1/models", json=embedder).raise_for_status()
    try:
        console.sign_in(tenant.key, THAT_DAY).press("New booking")
        expect(console.dialog.locator("[name=model] option")).to_have_text(["chat", "embeds"])
        console.fill(kind="seat", model="embeds")
        expect(console.dialog.locator("[name=kind] option")).to_have_text(["A whole device", "GPUs with no model"])
        expect(preview(console)).to_contain_text("Price1.00")
    finally:
        server.api.delete("/api/v1/models/embeds").raise_for_status()


def test_a_refusal_names_fields_as_the_form_does(console, tenant, set_limits):
    set_limits(longest_booking="2h")
    console.sign_in(tenant.key, THAT_DAY).press("New booking")
    for fields, words in (
        ({"duration": "soon"}, "^Duration: "),
        ({"duration": "3h"}, r"^A booking may last at most 2h, not 3h\.$"),
        ({"duration": "1h", "kind": "seat", "tokens_per_s": 2_000_000}, "^Tokens per second: should be less"),
        ({"tokens_per_s": 5, "start": f"{DAY}T08:00", "repeat": "chosen", "days": "x"}, "^Days: 'x' is no day"),
    ):
        console.fill(**fields)
        expect(preview(console)).to_have_text(re.compile(words))


def test_try_it_runs_only_under_the_booking_that_is_shown(console, server, tenant):
    def requests(booking):
        return tenant.http.get(f"/api/v1/bookings/{booking['id']}/statement").json()["delivered"]["requests"]

    seats = [tenant.ask_to_book("chat", kind="seat", tokens_per_s=5).raise_for_status().json() for _ in range(2)]
    for seat in seats:
        tenant.booking_in("active", seat)
    console.sign_in(tenant.key, f"bookings/{book(tenant, at('10:00'))['id']}")
    expect(console.page.get_by_role("button", name="Send")).to_be_disabled()
    for seat in seats:
        ask(console.go(f"bookings/{seat['id']}"), "Hello")
        expect(console.card("Try it")).to_contain_text("Served by your seat")
    assert list(map(requests, seats)) == [1, 1]


def test_a_request_that_names_a_booking_which_is_not_active_is_refused(tenant):
    headers, body = {"x-slotbook-booking": book(tenant, at("10:00"))["id"]}, {"model": "chat", "prompt": "Hi"}
    answer = tenant.http.post("/v1/completions", json=body, headers=headers)
    assert (answer.status_code, answer.json()["error"]["code"]) == (409, "booking_not_active")
