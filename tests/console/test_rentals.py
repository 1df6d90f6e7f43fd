"""The Earnings page shows a rented machine with its cost, and the operator ends it there."""

from playwright.sync_api import expect

from tests.support.builders import model
from tests.support.renting import CPU, GATEWAY, RENT
from tests.support.standalone import OPERATOR_KEY, Standalone
from tests.support.waiting import until


def test_the_operator_sees_why_a_machine_is_rented_and_ends_it(visit, paths):
    with Standalone(
        paths, [CPU], models=[model(min_replicas=1)], gateway=GATEWAY, rent=RENT | {"queued_for": "1s"}
    ) as server:
        until(lambda: server.api.get("/api/v1/rentals").json()["data"])
        console = visit(server).sign_in(OPERATOR_KEY, "earnings")
        main, row = console.page.get_by_role("main"), console.page.get_by_role("row").filter(has_text="m needs")
        expect(main).to_contain_text("4.80 of 100.00 is spent or committed")
        expect(main).to_contain_text("of machines, so far")
        row.get_by_role("button", name="End").click()
        console.submit("End the rental")
        expect(row).to_contain_text("the operator ended it")
