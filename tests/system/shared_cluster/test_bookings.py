"""A tenant books whole GPUs, uses them alone, and pays for the time."""

from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from itertools import islice

import openai
import pytest

from tests.support.waiting import until


def tier(answer):
    return answer.raise_for_status().headers["x-slotbook-tier"]


def window(booking):
    return datetime.fromisoformat(booking["end"]) - datetime.fromisoformat(booking["start"])


def test_a_booked_device_generates_only_for_its_tenant(server, tenant):
    rival = server.tenant()
    booking = tenant.book("sim")
    mine, theirs = tenant.chat("sim"), rival.chat("sim")
    assert (tier(mine), tier(theirs), window(booking)) == ("gpu", "spot", timedelta(minutes=30))
    assert mine.headers["x-slotbook-replica"] == f"sim@{booking['devices'][0]}" != theirs.headers["x-slotbook-replica"]

    cancelled = tenant.cancel(booking)
    assert cancelled["charged_nanos"] == window(cancelled) // timedelta(microseconds=1)  # at 3.60 an hour
    assert tenant.usage()["charged_nanos"] == cancelled["charged_nanos"] == tenant.cancel(booking)["charged_nanos"]
    assert tier(tenant.chat("sim")) == "spot"


def test_with_every_device_booked_others_are_told_when_to_return(server, tenant):
    with ThreadPoolExecutor(20) as pool:
        answers = list(pool.map(lambda _: tenant.ask_to_book("sim"), range(20)))
    assert sorted(answer.status_code for answer in answers) == [201] * 2 + [409] * 18
    ends = [tenant.booking_in("active", answer.json())["end"] for answer in answers if answer.is_success]

    rival = server.tenant()
    assert rival.ask_to_book("sim").json()["error"]["next_available"] == min(ends)
    refused = rival.chat("sim")
    assert (refused.status_code, "is booked" in refused.text, "retry-after" in refused.headers) == (503, True, True)


@pytest.mark.without_ray
def test_a_booking_of_several_gpus_takes_them_from_spot_work_after_its_grace(server, tenant):
    with server.tenant().stream("sim", 90_000) as spot:
        booking = tenant.book("pair")
        with pytest.raises(openai.APIError, match=r"needed for a booking|broke off"):
            list(spot)
    assert (len(booking["devices"]), booking["price_nanos"], tier(tenant.chat("pair"))) == (2, 3_600_000_000, "gpu")
    assert [[e["model"] for e in device["engines"]] for device in server.devices()] == [["pair"], ["pair"], []]


@pytest.mark.without_ray
def test_a_booking_ends_by_itself_and_costs_its_price(tenant):
    booking = tenant.booking_in("completed", tenant.ask_to_book("sim", "1s").json())
    assert booking["charged_nanos"] == tenant.usage()["charged_nanos"] == 1_000_000
    until(lambda: tier(tenant.chat("sim")) == "spot")


@pytest.mark.without_ray
def test_a_booking_whose_engine_will_not_start_fails_and_costs_nothing(server, tenant):
    assert "The engine for broken failed" in server.cli(
        "book", "broken", "--duration", "1h", key=tenant.key, check=False
    )
    assert tenant.usage()["charged_nanos"] == 0


def test_a_prepaid_tenant_can_book_with_money_that_the_gateway_had_leased(server):
    tenant = server.tenant(credit="1.80002")
    tenant.chat("sim").raise_for_status()  # costs 0.00001, and leases a quarter of the rest
    assert tenant.ask_to_book("sim", "30m").status_code == 201
    assert tenant.ask_to_book("sim", "1s").json()["error"]["code"] == "insufficient_quota"


@pytest.mark.parametrize(
    ("fields", "status", "message"),
    [
        ({"model": "nope"}, 404, "does not exist"),
        ({"model": "huge"}, 409, "needs 30.0 GiB"),
        ({"model": "team/big:1.5"}, 400, "providers serve it"),
        ({"duration": "30"}, 400, "Give it a unit"),
        ({"duration": "-1h"}, 400, "out of range"),
        ({"start": "2099-01-01T00:00:00Z"}, 400, "furthest_start"),
        ({"start": "2020-01-01T00:00:00Z"}, 400, "in the past"),
        ({"start": "2099-01-01T00:00:00"}, 400, "has no offset"),
        ({"kind": "seat"}, 400, "needs `tokens_per_s`"),
        ({"kind": "seat", "tokens_per_s": 0}, 400, "greater than or equal to 0.01"),
        ({"repeat": {"timezone": "../etc/passwd", "count": 2}}, 400, "not a time zone"),
        ({"tenant": "someone-else"}, 403, "belongs to"),
    ],
)
def test_a_booking_that_cannot_be_kept_is_refused(tenant, fields, status, message):
    answer = tenant.http.post("/api/v1/bookings", json={"kind": "gpu", "model": "sim", "duration": "1h"} | fields)
    assert (answer.status_code, message in answer.json()["error"]["message"]) == (status, True), answer.text


def test_bookings_are_paged(tenant):
    made = [tenant.cancel(tenant.ask_to_book("sim").json())["id"] for _ in range(3)]
    first = tenant.http.get("/api/v1/bookings", params={"limit": 2}).json()
    rest = tenant.http.get("/api/v1/bookings", params={"after": made[1]}).json()
    assert ([b["id"] for b in first["data"] + rest["data"]], first["has_more"], rest["has_more"]) == (made, True, False)


@pytest.mark.without_ray
def test_a_request_that_outlives_its_booking_pays_for_the_rest_as_spot(server, tenant):
    booking = tenant.book("sim")
    with tenant.stream("sim", 90_000) as stream:
        time_nanos = tenant.cancel(booking)["charged_nanos"]
        assert len(list(islice(stream, 1000))) == 1000
    usage = until(lambda: tenant.usage()["requests"] and tenant.usage())
    paid_tokens, odd = divmod(usage["charged_nanos"] - time_nanos, 2000)
    assert (0 < paid_tokens < usage["output_tokens"], odd) == (True, 0)


def test_or_is_cut_off_if_its_tenant_cannot(server):
    tenant = server.tenant(credit="0.1")
    booking = tenant.book("sim", "1m")
    with tenant.stream("sim", 90_000) as stream:
        tenant.cancel(booking)
        with pytest.raises(openai.APIError, match="could cost up to"):
            list(stream)
    assert tenant.usage()["balance_nanos"] >= 0
