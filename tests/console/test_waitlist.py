"""A booking that has no room joins the waitlist from its form, and the operator's calendar shows it."""

from datetime import timedelta

from playwright.sync_api import expect

from cluster.common.clock import utc_now


def test_a_refused_booking_waits_shows_as_demand_and_is_booked(console, operator, server, tenant):
    start = (utc_now() + timedelta(days=2)).replace(hour=9, minute=0, second=0, microsecond=0)
    body = {"model": "chat", "start": start.isoformat(), "duration": "4h", "tenant": server.tenant().name}
    taken = [server.api.post("/api/v1/bookings", json=body).json()["id"] for _ in range(2)]
    console.sign_in(tenant.key)
    page = console.page
    for price in ("8", "9"):
        console.press("New booking")
        page.get_by_label("Start").fill(f"{start:%Y-%m-%dT%H:%M}")
        page.get_by_label("Duration").fill("3h")
        console.press("Wait for room")
        page.get_by_label("Highest price").fill(price)
        expect(page.get_by_role("dialog")).to_contain_text(f"At most{price}.00")
        console.submit("Join")
    page.get_by_role("link", name="Show the waitlist").click()
    expect(page.get_by_role("row").filter(has_text="waiting")).to_have_count(2)

    calendar = operator(f"calendar?day={start:%Y-%m-%d}").page
    calendar.get_by_role("group", name="Unmet demand").get_by_role("button", name="6 GPU-hours, 2 waiting").click()
    expect(calendar.get_by_role("dialog").get_by_role("row").filter(has_text=tenant.name)).to_have_count(2)

    page.get_by_role("row").filter(has_text="9.00").get_by_role("button", name="Withdraw").click()
    expect(page.get_by_role("row").filter(has_text="9.00")).to_contain_text("withdrawn")
    server.api.delete(f"/api/v1/bookings/{taken[0]}").raise_for_status()
    page.get_by_role("link", name="Open the booking").click()
    expect(page.get_by_role("main")).to_contain_text("No fee to cancel until")
