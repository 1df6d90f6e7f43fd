"""The operator adjusts an invoice and closes its month, and the tenant prints it."""

import csv

from playwright.sync_api import expect

from tests.console.fleet import Fleet
from tests.support import past_month
from tests.support.builders import gpu
from tests.support.standalone import OPERATOR_KEY


def test_a_month_is_adjusted_closed_and_printed(visit, paths):
    month = past_month.write(paths)
    with Fleet(paths, [gpu("a")], invoices=past_month.INVOICES) as server:
        console = visit(server).sign_in(OPERATOR_KEY, "invoices")
        console.page.get_by_label("Month", exact=True).select_option(month)
        expect(console.row("acme")).to_contain_text(f"{past_month.COST_CENTRE}draftMetered2.31")
        console.press("Adjust", console.row("acme"))
        console.submit("Adjust", amount="0.50", reason="The <i>outage</i>")
        expect(console.row("acme")).to_contain_text("1.81")
        console.press("Close the month")
        expect(console.dialog).to_contain_text("2 invoices, for 3.82 in all")
        console.submit("Close the month")
        expect(console.row("acme")).to_contain_text("closed")
        expect(console.page.get_by_role("button", name="Adjust")).to_have_count(0)
        assert {row["tenant"] for row in csv.DictReader(console.download(console.page).splitlines())} == {
            "acme",
            "paid",
        }

        key = server.api.post("/api/v1/tenants/acme/keys", json={}).json()["key"]
        own = visit(server, color_scheme="dark").sign_in(key, f"invoices?month={month}")
        expect(own.page.get_by_role("row").get_by_role("link")).to_have_text(["acme"])
        own.page.get_by_role("link", name="acme").click()
        invoice = own.card("Invoice")
        expect(invoice.locator("td:last-child")).to_have_text(["0.01", "0.30", "1.00", "1.00", "-0.50", "1.81"])
        for text in (past_month.COST_CENTRE, "The <i>outage</i>", "Total in INR", "the total is 1.813", "Asia/Kolkata"):
            expect(invoice).to_contain_text(text)
        own.page.emulate_media(media="print")
        assert own.page.locator("body").inner_text().split() == invoice.inner_text().split()
        expect(invoice).to_have_css("background-color", "rgb(255, 255, 255)")


def test_the_earnings_show_a_provider_apart_from_the_devices(operator, tenant):
    tenant.chat("theirs").raise_for_status()
    console = operator("earnings")
    expect(console.card("By provider").get_by_role("row")).to_have_count(2)
    expect(console.card("By device")).not_to_contain_text("provider-")
