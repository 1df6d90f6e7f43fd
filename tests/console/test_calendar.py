"""A tenant books, extends and cancels in the calendar, by mouse or by keyboard, in its own time zone."""

import re
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

from playwright.sync_api import expect

DAY = (datetime.now(UTC) + timedelta(days=3)).date()
THAT_DAY = f"calendar?day={DAY}"


def at(clock):
    return f"{DAY}T{clock}:00Z"


def book(tenant, start, duration="2h", **fields):
    return tenant.ask_to_book("chat", duration, start=start, **{"gpu_type": "Big"} | fields).raise_for_status().json()


def bookings(tenant):
    return [(b["start"], b["end"], b["state"]) for b in tenant.http.get("/api/v1/bookings").json()["data"]]


def track(console):
    return console.page.get_by_role("group", name="head gpu-a").locator(".track")


def drag(console, begin, end, hours=24):
    """Drags along the row, between two positions that are given in hours from its left edge."""
    box, mouse = track(console).bounding_box(), console.page.mouse
    for hour, then in ((begin, mouse.down), (end, mouse.up)):
        mouse.move(box["x"] + box["width"] * hour / hours, box["y"] + box["height"] / 2, steps=2)
        then()


def test_a_drag_books_at_the_price_shown_and_the_bar_extends_and_cancels_in_place(console, tenant):
    drag(console.sign_in(tenant.key, THAT_DAY), 9.1, 11.4)
    expect(console.dialog.locator(".price")).to_contain_text(re.compile(r"0?9:00\W+11:30.*Big.*Price10\.00"))
    assert bookings(tenant) == []
    console.submit("Book")
    assert bookings(tenant) == [(at("09:00"), at("11:30"), "scheduled")]

    bar = track(console).get_by_role("button", name="chat")
    bar.click()
    console.press("Extend", console.dialog)
    console.fill(duration="90m")
    expect(console.dialog.locator(".price")).to_contain_text(re.compile(r"13:00.*costs 6\.00.*New total16\.00"))
    console.submit("Extend")
    expect(bar).to_have_accessible_name(re.compile("13:00$"))
    row, box = track(console).bounding_box(), bar.bounding_box()
    assert [round(24 * px / row["width"], 1) for px in (box["x"] - row["x"], box["width"])] == [9, 4]

    bar.click()
    console.press("Cancel", console.dialog)
    console.submit("Cancel the booking")
    expect(bar).to_have_count(0)
    assert (bookings(tenant)[0][2], console.page.url.endswith(THAT_DAY)) == ("cancelled", True)


def test_others_bookings_are_only_taken_and_a_conflict_offers_the_next_window(console, server, tenant, operator):
    other = server.tenant()
    book(other, at("10:00"))
    console.refusals_expected.add(409)
    console.sign_in(tenant.key, THAT_DAY)
    track(console).get_by_role("button", name="Taken").click()
    expect(console.dialog).to_contain_text("Another tenant has this device")
    assert not re.search(f"{other.name}\\b|chat|bk[-_]", console.page.content())
    console.page.keyboard.press("Escape")
    expect(track(operator(THAT_DAY)).get_by_role("button")).to_contain_text(other.name)

    drag(console, 8.1, 11)
    expect(console.dialog.get_by_label("Duration")).to_have_value("2h")  # a drag stops at what is taken
    console.fill(start=f"{DAY}T11:00")
    offer = console.dialog.get_by_role("button", name=re.compile(r"Take the next free window: .*12:0\d"))
    expect(offer).to_be_visible()
    expect(console.dialog.get_by_role("button", name="Book", exact=True)).to_be_disabled()
    offer.click()
    console.submit("Book")
    ((start, *_),) = bookings(tenant)
    assert at("12:00") <= start < at("12:10")


def test_the_form_books_a_series_of_seats_which_show_their_share(console, tenant):
    console.sign_in(tenant.key, f"{THAT_DAY}&span=week").press("New booking")
    console.fill(kind="seat", tokens_per_s=10, start=f"{DAY}T06:00", duration="12h", gpu_type="Big")
    console.fill(repeat="daily", count=3)
    expect(console.dialog.locator(".price")).to_contain_text(re.compile(r"2 more times.*Price3\.60"))
    console.submit("Book")
    seats = track(console).get_by_role("button", name="1 seat · 1 yours · 25%")
    expect(seats).to_have_count(3)
    share, whole = (part.bounding_box()["height"] for part in (seats.first.locator(".share"), seats.first))
    assert round(share / whole, 2) == 0.25

    seats.first.click()
    console.press("Open", console.dialog)
    console.press("Cancel", console.dialog)
    console.dialog.get_by_label("its whole series").check()
    console.submit("Cancel the booking")
    expect(seats).to_have_count(0)


def test_the_form_books_chosen_days_and_a_seat_whose_further_requests_wait(console, tenant):
    console.sign_in(tenant.key, THAT_DAY).press("New booking")
    console.fill(kind="seat", tokens_per_s=10, overflow="wait", start=f"{DAY}T06:00", repeat="chosen", days="mon, x")
    expect(console.dialog.get_by_role("alert")).to_contain_text("'x' is no day")
    console.fill(days="Mon, Thursday")
    console.submit("Book")
    expect(console.page.get_by_text("Booked for")).to_contain_text("and 3 more times until")
    made = tenant.http.get("/api/v1/bookings").json()["data"]
    assert sorted(f"{datetime.fromisoformat(one['start']):%a}" for one in made) == ["Mon", "Mon", "Thu", "Thu"]
    assert {one["overflow"] for one in made} == {"wait"}


def test_cancelling_a_series_from_its_last_booking_gives_the_fees_of_all(console, server, tenant):
    def set_terms(notice, fee):
        terms = {"cancel_notice": notice, "cancel_fee_percent": fee}
        server.api.patch("/api/v1/capacity", json=terms).raise_for_status()

    set_terms("30d", 50)
    try:
        book(tenant, at("10:00"), "1h", repeat={"days": "daily", "count": 3, "timezone": "UTC"})
    finally:
        set_terms(None, None)
    console.sign_in(tenant.key, "bookings").press("Cancel", console.row("chat").last)
    expect(console.row("chat")).to_contain_text(["series"] * 3)
    expect(console.dialog.locator(".price")).to_contain_text("Fee2.00")
    console.dialog.get_by_label("its whole series, earlier bookings too").check()
    expect(console.dialog.locator(".price")).to_contain_text(re.compile(r"ends 3 bookings.*Fee6\.00"))
    console.submit("Cancel the booking")
    expect(console.toast).to_have_text("Cancelled. The whole series cost 6.00.")
    assert [state for *_, state in bookings(tenant)] == ["cancelled"] * 3


def test_the_form_names_a_faulty_field_as_its_label_does(console, tenant):
    console.sign_in(tenant.key, THAT_DAY).press("New booking")
    for fields, label in (
        ({"kind": "seat", "tokens_per_s": ""}, "Tokens per second"),
        ({"tokens_per_s": 5, "streams": 0}, "Streams"),
        ({"kind": "gpu", "start": f"{DAY}T08:00", "repeat": "daily", "count": ""}, "Occurrences"),
    ):
        console.fill(**fields)
        expect(console.dialog.get_by_role("alert")).to_have_text(re.compile(f"^{label}: "))
    console.fill(repeat="")
    expect(console.dialog.get_by_role("button", name="Book", exact=True)).to_be_enabled()


def test_times_are_the_viewers_own(visit, server, tenant):
    book(tenant, at("00:15"), "1h")
    console = visit(server, timezone_id="Asia/Kathmandu").sign_in(tenant.key, THAT_DAY)
    expect(console.page.get_by_text(re.compile("Times are in Asia/Kath?mandu"))).to_be_visible()
    expect(track(console).get_by_role("button")).to_have_accessible_name(re.compile(r"0?6:00\W+0?7:00"))
    expect(console.page.locator(".now")).to_have_count(0)
    drag(console, 12.1, 12.9)
    console.submit("Book")
    assert bookings(tenant)[1][:2] == (at("06:15"), at("07:15"))

    before = datetime.now(ZoneInfo("Asia/Kathmandu"))
    console.go(f"calendar?span=week&day={before.date()}")
    hours = 7 * 24 * float(console.page.locator(".now").evaluate("line => parseFloat(line.style.left)")) / 100
    shown = before.replace(hour=0, minute=0, second=0) + timedelta(hours=hours)
    assert before - timedelta(minutes=1) < shown < datetime.now(UTC) + timedelta(minutes=1)


def test_a_day_on_which_the_clocks_change_has_its_own_hours(visit, server, tenant):
    console = visit(server, timezone_id="Europe/Berlin").sign_in(tenant.key, "calendar?day=2090-10-29")
    expect(console.page.locator(".ruler .track span")).to_have_count(25)
    expect(console.go("calendar?day=2090-03-26").page.locator(".ruler .track span")).to_have_count(23)
    console.press("New booking")
    console.fill(start="2090-03-26T02:30")
    expect(console.dialog.get_by_role("alert")).to_have_text("The clocks skip that time. Choose another.")


def test_the_keyboard_alone_books_and_cancels(console, tenant):
    page = console.sign_in(tenant.key, THAT_DAY).page

    def tab_to(target):
        target.wait_for()
        for _ in range(40):
            if target.evaluate("element => element === document.activeElement"):
                return
            page.keyboard.press("Tab")
        raise AssertionError(f"Tab never reaches {target}")

    def enter(name):
        expect(button := console.dialog.get_by_role("button", name=name, exact=True)).to_be_enabled()
        tab_to(button)
        page.keyboard.press("Enter")

    tab_to(page.get_by_role("group", name="Devices over time"))
    for key in ("ArrowDown", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    expect(console.dialog.get_by_label("Type of device")).to_have_value("Small")
    enter("Book")
    expect(bar := page.get_by_role("group", name="spare gpu-b").get_by_role("button", name="chat")).to_be_visible()
    page.keyboard.press("ArrowRight")
    expect(bar).to_be_focused()
    page.keyboard.press("Enter")
    enter("Cancel")
    enter("Cancel the booking")
    expect(bar).to_have_count(0)
    expect(page.get_by_role("group", name="Devices over time")).to_be_focused()
    assert bookings(tenant)[0][::2] == (at("00:00"), "cancelled")


def test_a_lost_price_can_be_asked_for_again_and_a_booking_whose_answer_is_lost_is_made_once(console, server, tenant):
    def lose(route):
        headers = {"idempotency-key": route.request.headers["idempotency-key"]}
        address = route.request.url.removeprefix(console.origin)
        tenant.http.post(address, json=route.request.post_data_json, headers=headers).raise_for_status()
        route.abort()

    console.refusals_expected.add("ERR_FAILED")
    console.sign_in(tenant.key, THAT_DAY).page.route("**/api/v1/bookings?*", lose, times=1)
    console.page.route("**/api/v1/quotes", lambda route: route.abort())
    console.press("New booking")
    console.fill(start=f"{DAY}T08:00")
    expect(console.dialog.locator(".preview:not([aria-busy])")).to_contain_text("Slotbook does not answer")
    console.page.unroute("**/api/v1/quotes")
    console.press("Ask again", console.dialog)
    console.press("Book", console.dialog)
    expect(console.dialog.get_by_role("alert")).to_contain_text("Slotbook does not answer")
    console.submit("Book")
    assert len(bookings(tenant)) == 1


def test_a_price_that_rose_while_the_form_was_open_is_shown_before_it_is_charged(console, server, tenant):
    console.refusals_expected.add(409)
    console.sign_in(tenant.key, THAT_DAY).press("New booking")
    console.fill(start=f"{DAY}T08:00")
    expect(price := console.dialog.locator(".preview:not([aria-busy])")).to_contain_text(
        re.compile(r"Small.*Price1\.00")
    )
    book(server.tenant(), at("08:00"), gpu_type="Small")
    console.press("Book", console.dialog)
    expect(console.dialog.get_by_role("alert")).to_contain_text("This has changed since it was shown")
    expect(price).to_contain_text(re.compile(r"Big.*Price4\.00"))
    assert bookings(tenant) == []
    console.submit("Book")
    assert len(bookings(tenant)) == 1
