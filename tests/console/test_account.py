"""A tenant sees its usage and manages its keys and its calendar feed."""

import csv
import re

from playwright.sync_api import expect

from tests.support.waiting import until


def test_usage_shows_the_ledgers_totals_by_model_and_key_and_as_csv(console, server, tenant, provider):
    provider.reset()
    expect(console.sign_in(tenant.key, "usage").card("Spend")).to_contain_text("Nothing was used")
    expect(console.stat("Balance")).to_have_text("100.00")

    tenant.chat("chat", max_tokens=40).raise_for_status()
    tenant.chat("theirs").raise_for_status()
    usage = tenant.usage()
    console.refresh()
    expect(console.stat("Spent")).to_have_text(f"{usage['charged_nanos'] / 1e9:.2f}")
    expect(console.stat("Balance")).to_have_text(f"{usage['balance_nanos'] / 1e9:.2f}")
    expect(console.row("theirs").get_by_role("cell")).to_contain_text(["theirs", "%", "1", "7", "2", "0.01"])
    expect(console.card("Tokens").locator("[title*='theirs: 9']")).to_have_count(1)
    rows = list(csv.DictReader(console.download(console.card("By model")).splitlines()))
    assert {row["model"]: row["output_tokens"] for row in rows if row["model"]} == {"chat": "40", "theirs": "2"}

    console.press("By key")
    console.press("7 days")
    console.page.reload()
    expect(console.card("By key").locator("tbody tr")).to_have_count(1)
    expect(console.card("Spend").locator(".bars > div")).to_have_count(7)


def test_usage_tells_keys_of_one_name_apart(console, server, tenant, operator):
    def used_key(owner):
        key = server.api.post(f"/api/v1/tenants/{owner.name}/keys", json={"name": "production"}).json()
        body = {"model": "chat", "prompt": "Hello", "max_tokens": 1}
        server.http(key["key"]).post("/v1/completions", json=body).raise_for_status()
        return key["id"]

    other = server.tenant()
    old, new, _ = map(used_key, (tenant, tenant, other))
    console.sign_in(tenant.key, "usage?by=key")
    assert set(console.page.locator("td:first-child").all_inner_texts()) == {f"production ({id})" for id in (old, new)}
    names = operator("usage?by=key").page.locator("td:first-child").all_inner_texts()
    assert {f"{tenant.name}: production ({old})", f"{other.name}: production"} <= set(names)


def test_a_tenant_makes_a_key_with_limits_and_revokes_it(console, server, tenant):
    console.sign_in(tenant.key, "keys").press("New key")
    console.submit("Make the key", name="notebook", models="chat", requests_per_minute=600)
    secret = console.dialog.locator("code").inner_text()
    console.submit("Done")
    expect(console.row("notebook")).to_contain_text("chat · 600 requests/min")
    assert secret not in console.page.content()
    assert [model["id"] for model in server.http(secret).get("/v1/models").json()["data"]] == ["chat"]

    console.press("Revoke", console.row("notebook"))
    console.submit("Revoke")
    expect(console.row("notebook")).to_contain_text("revoked")
    until(lambda: server.http(secret).get("/v1/models").status_code == 401)


def test_a_tenant_makes_a_feed_and_revokes_it(console, server, tenant):
    console.sign_in(tenant.key, "keys").press("Make an address")
    console.submit("Make the address")
    path = console.dialog.locator("code").inner_text().removeprefix(console.origin)
    console.submit("Done")
    assert server.api.get(path).text.startswith("BEGIN:VCALENDAR")

    console.press("Revoke the address")
    console.submit("Revoke")
    expect(console.card("Calendar feed")).to_contain_text("There is no address yet")
    until(lambda: server.api.get(path).status_code == 404)


def test_a_page_says_when_it_is_loading_has_failed_is_empty_or_is_out_of_date(console, tenant):
    page, held, listing = console.page, [], re.compile(r"/api/v1/bookings\?")
    console.refusals_expected |= {502, 404, "ERR_FAILED"}
    console.sign_in(tenant.key)
    page.route(listing, lambda route: held.append(route), times=1)
    page.get_by_role("link", name="Bookings").click()
    expect(page.get_by_text("Loading…")).to_be_visible()

    until(lambda: page.title() and held)[0].fulfill(status=502, body="<h1>Bad gateway</h1>")
    expect(page.get_by_role("alert")).to_contain_text("Slotbook does not answer (502)")
    page.get_by_role("button", name="Try again").dispatch_event("click")
    expect(empty := page.get_by_text("Nothing is booked")).to_be_visible()

    page.route(listing, lambda route: route.abort())
    console.refresh()
    expect(stale := page.get_by_text("This may be out of date")).to_be_visible()
    expect(empty).to_be_visible()
    page.unroute(listing)
    console.refresh()
    expect(stale).to_have_count(0)

    expect(console.go("bookings/unknown").page.get_by_role("alert")).to_contain_text("no booking")
    expect(console.go("calendar?search=nothing").page.get_by_text("No device matches")).to_be_visible()


def test_a_tenant_opts_in_to_untrusted_hosts_and_out_again(console, tenant):
    console.sign_in(tenant.key, "keys").press("Opt in")
    console.submit("Opt in")
    expect(console.card("Untrusted hosts")).to_contain_text("They may serve your requests")
    console.press("Opt out")
    console.submit("Opt out")
    until(lambda: not tenant.http.get(f"/api/v1/tenants/{tenant.name}").json()["untrusted_hosts"])
