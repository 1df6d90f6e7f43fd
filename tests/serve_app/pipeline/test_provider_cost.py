"""What a provider charges is a cost in the reports, for every attempt, and is never shown to a tenant."""

import csv
from contextlib import closing

import pytest
from typer.testing import CliRunner

from cluster.cli.main import app
from cluster.control.common.sums import ReportQuery
from tests.support.builders import gpu, run
from tests.support.fake_provider import HELLO, USAGE, FakeProvider, chunk
from tests.support.standalone import Standalone
from tests.support.waiting import until

COST = {"input_mtok": "3", "cached_input_mtok": "1", "output_mtok": "50"}
CACHED = USAGE | {"usage": USAGE["usage"] | {"prompt_tokens_details": {"cached_tokens": 4}}}
BEGUN = chunk({"role": "assistant", "content": "Hel"}) | {"usage": {"prompt_tokens": 7, "completion_tokens": 1}}


@pytest.fixture
def providers():
    with closing(FakeProvider()) as first, closing(FakeProvider()) as second:
        yield first, second


@pytest.fixture
def server(paths, providers):
    first, second = ({"url": provider.url, "cost": COST} for provider in providers)
    prices = {"input_mtok": "10", "output_mtok": "100"}
    hosted = {"name": "m", "providers": [first, second | {"overflow_only": True}], "prices": prices}
    with Standalone(paths, [gpu("gpu-a")], models=[hosted]) as server:
        until(lambda: server.model("m")["state"] == "ready")
        yield server


def costs(server):
    groups = server.api.get("/api/v1/earnings", params={"group_by": "device"}).json()["groups"]
    return sorted((g["provider_charged_nanos"], g["provider_cost_nanos"]) for g in groups if g["provider_cost_nanos"])


def test_a_provider_earns_nothing_and_its_cost_is_kept_from_tenants(server, providers):
    providers[0].events = [*HELLO[:2], CACHED, "[DONE]"]
    tenant = server.tenant()
    answer = tenant.chat("m")
    assert costs(server) == [(270_000, 3 * 3000 + 4 * 1000 + 2 * 50_000)]
    (row,) = csv.DictReader(server.api.get("/api/v1/earnings?format=csv&group_by=day").text.splitlines())
    assert (row["earned_nanos"], row["spot_nanos"], row["provider_cost"]) == ("0", "0", "0.000113000")
    assert CliRunner().invoke(app, ["earnings"], env=server.env()).stdout.split()[-5:-1] == [
        "0.00",
        "0.00027",
        "0.000113",
        "0.00",
    ]

    own = server.http(tenant.key)
    month = own.get("/api/v1/months").json()["data"][-1]["month"]
    paths = ("/v1/models", "/api/v1/usage?group_by=model", f"/api/v1/invoices?month={month}", "/api/v1/accounts")
    for seen in (answer, *(own.get(path).raise_for_status() for path in paths)):
        assert ("113000" in seen.text, '"cost"' in seen.text, "cost_nanos" in seen.text) == (False, False, False)
    assert own.get("/api/v1/earnings").status_code == 403


def test_an_attempt_that_breaks_off_has_its_cost_at_its_own_provider(server, providers):
    providers[0].events = [BEGUN]
    assert server.tenant().chat("m").status_code == 200
    broken = len(providers[0].received)
    assert costs(server) == [(0, broken * (7 * 3000 + 50_000)), (270_000, 7 * 3000 + 2 * 50_000)]


def test_a_run_that_fails_costs_the_operator_but_not_the_tenant(server, providers):
    providers[0].events = providers[1].events = [BEGUN]
    assert server.tenant().chat("m").status_code == 502
    attempts = sum(len(provider.received) for provider in providers)
    assert tuple(map(sum, zip(*costs(server), strict=True))) == (0, attempts * (7 * 3000 + 50_000))


def test_a_request_that_a_provider_refuses_costs_nothing(server, providers):
    providers[0].status, providers[0].events = 400, {"error": {"message": "No."}}
    assert (server.tenant().chat("m").status_code, costs(server)) == (400, [])


async def test_a_run_that_a_booking_covers_has_its_cost_and_an_old_record_is_no_earning(world):
    w = await world()
    seated = {"tier": "seat", "devices": ("provider-abc",), "cost_nanos": {"provider-abc": 40}}
    await w.ship(run(nanos=0, replica="m@provider-0", **seated), run(nanos=7, replica="m@provider-0"), run(nanos=100))
    report = await w.services.reports.earnings(ReportQuery({}))
    assert (report.earned_nanos, report.provider_charged_nanos, report.provider_cost_nanos) == (100, 7, 40)
