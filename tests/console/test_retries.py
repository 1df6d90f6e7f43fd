"""A change whose answer is lost is done once, however it is tried again, and a new one is never taken for it."""

from playwright.sync_api import expect


def test_a_retry_credits_nothing_more_and_a_later_credit_of_the_same_amount_does(operator, server, tenant):
    console = operator("tenants")
    console.refusals_expected |= {"ERR_FAILED", 409}

    def balance():
        return server.api.get(f"/api/v1/tenants/{tenant.name}").json()["balance_nanos"] / 10**9

    def lose_the_answer(route):
        server.api.post(
            route.request.url.removeprefix(console.origin),
            content=route.request.post_data,
            headers={name: route.request.headers[name] for name in ("content-type", "idempotency-key")},
        ).raise_for_status()
        route.abort()

    def credit_unanswered():
        console.page.route("**/credits", lose_the_answer, times=1)
        console.press("Add credit", console.row(tenant.name))
        console.fill(amount="10")
        console.press("Add credit", console.dialog)
        expect(console.dialog.get_by_role("alert")).to_contain_text("Slotbook does not answer")

    credit_unanswered()
    console.submit("Add credit")
    assert balance() == 110

    credit_unanswered()
    console.submit("Close")
    expect(console.row(tenant.name)).to_contain_text("120.00")
    console.press("Add credit", console.row(tenant.name))
    console.submit("Add credit", amount="10")
    assert balance() == 130

    credit_unanswered()
    console.fill(amount="15")
    console.press("Add credit", console.dialog)
    expect(console.dialog.get_by_role("alert")).to_contain_text("Your earlier try was done after all")
    assert balance() == 140
