"""People sign in with a key or by single sign-on, and a sign-in ends when it should."""

import json
from datetime import UTC, datetime, timedelta

from playwright.sync_api import expect

from tests.support.waiting import until


def by_single_sign_on(console, at="", **person):
    """The provider has no form, so its page posts the person's claims when it is loaded again."""
    page = console.page
    console.refusals_expected |= {404, 500}
    page.goto(f"{console.origin}/console{at}")
    page.get_by_role("link", name="Use single sign-on").click()
    page.wait_for_url("**/interaction/*")
    page.route("**/interaction/*", lambda route: route.continue_(method="POST", post_data=json.dumps(person)))
    page.evaluate("location.assign(location.href)")
    page.wait_for_url(lambda url: url.startswith(f"{console.origin}/console"))
    page.unroute("**/interaction/*")


def test_a_key_signs_in_until_signing_out_and_no_script_can_read_it(console, tenant):
    page = console.page
    console.refusals_expected.add(401)
    page.goto(f"{console.origin}/console#/usage")
    page.get_by_label("Key").fill("not-a-key")
    console.press("Sign in")
    expect(page.get_by_role("alert")).to_contain_text("key")

    console.sign_in(tenant.key, "usage")
    page.reload()
    expect(page.get_by_role("heading", level=1)).to_have_text("Usage")
    expect(page.get_by_role("navigation").get_by_role("link")).to_have_text(
        ["Calendar", "Bookings", "Waitlist", "Batches", "Usage", "Requests", "Invoices", "Keys", "Members", "Models"]
    )
    (cookie,) = console.context.cookies()
    assert (cookie["httpOnly"], cookie["sameSite"], tenant.key in cookie["value"]) == (True, "Strict", False)
    assert page.evaluate("[document.cookie, localStorage.length, sessionStorage.length]") == ["", 0, 0]
    expect(console.go("devices").page.get_by_role("heading", level=1)).to_have_text("Not found")

    console.press("Sign out")
    expect(page.get_by_label("Key")).to_be_focused()
    console.context.add_cookies([cookie])
    page.reload()
    expect(page.get_by_label("Key")).to_be_visible()


def test_revoking_a_key_ends_its_sign_in(console, server, tenant):
    console.refusals_expected.add(401)
    console.sign_in(tenant.key, "bookings")
    (key,) = tenant.http.get("/api/v1/keys").json()["data"]
    server.api.delete(f"/api/v1/keys/{key['id']}").raise_for_status()
    until(lambda: console.refresh() or console.page.get_by_text("Your sign-in has ended").is_visible())
    expect(console.page.get_by_role("navigation")).to_have_count(0)


def test_single_sign_on_gives_the_role_of_a_persons_group_or_says_why_not(visit, server):
    server.api.post("/api/v1/tenants", json={"name": "search"}).raise_for_status()
    member, admin, stranger = visit(server), visit(server), visit(server)

    by_single_sign_on(member, sub="1", groups=["search"], email="member@example.org")
    expect(member.page.locator(".viewer")).to_contain_text(["search"])
    expect(member.page.locator(".viewer")).to_contain_text("member@example.org")
    expect(member.page.get_by_role("link", name="Devices")).to_have_count(0)

    by_single_sign_on(admin, sub="2", groups=["platform"])
    admin.page.get_by_role("link", name="Tenants").click()
    expect(admin.row("search")).to_be_visible()

    by_single_sign_on(stranger, sub="3", groups=["sales"])
    expect(stranger.page.get_by_role("alert")).to_contain_text("have no role here")
    stranger.page.goto(f"{stranger.origin}/console?error=Call+this+number")
    expect(stranger.page.get_by_role("alert")).to_contain_text("Single sign-on did not work")


def test_single_sign_on_ends_at_the_page_that_was_asked_for_and_an_expired_person_is_told_so(console, server):
    person = {"sub": "leaver", "groups": ["platform"]}
    console.refusals_expected.add(401)
    by_single_sign_on(console, "#/keys?role=operator", **person)
    expect(console.card("Keys of operators")).to_be_visible()

    keys = server.api.get("/api/v1/keys", params={"role": "operator"}).json()["data"]
    (path,) = (f"/api/v1/keys/{key['id']}" for key in keys if key["subject"] == "leaver")
    until(lambda: server.api.patch(path, json={"expires_at": str(datetime.now(UTC) + timedelta(seconds=1))}).is_success)
    until(lambda: console.refresh() or console.page.get_by_text("Your access has expired").is_visible())
    console.context.clear_cookies()
    by_single_sign_on(console, **person)
    expect(console.page.get_by_role("alert")).to_have_text("Your access has expired. Ask the operator to extend it.")


def test_every_tab_shows_whom_it_acts_as(console, server, tenant):
    other = server.tenant()
    console.refusals_expected.add(401)
    second = console.sign_in(tenant.key).context.new_page()
    second.goto(f"{console.origin}/console#/nothing")  # which asks for nothing, as a hidden tab does
    expect(second.locator(".viewer strong")).to_have_text(tenant.name)
    console.press("Sign out")
    expect(second.get_by_label("Key")).to_be_visible()
    console.sign_in(other.key)
    expect(second.locator(".viewer strong")).to_have_text(other.name)
