"""Users make bookings for later, seats, series and maintenance windows."""

import csv
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.waiting import until


def ahead(**delta):
    return (datetime.now(UTC) + timedelta(**delta)).replace(microsecond=0).isoformat()


def tier(answer):
    return answer.raise_for_status().headers["x-slotbook-tier"]


def test_of_200_requests_for_one_window_on_two_gpus_exactly_two_succeed(server, tenant):
    start = ahead(days=1)
    with ThreadPoolExecutor(100) as pool:
        answers = list(pool.map(lambda _: tenant.ask_to_book("sim", start=start), range(200)))
    assert sorted(answer.status_code for answer in answers) == [201] * 2 + [409] * 198
    (opening,) = {answer.json()["error"]["next_available"] for answer in answers if answer.is_error}
    assert (
        tenant.ask_to_book("sim", start=opening).json()["start"]
        == next(a for a in answers if a.is_success).json()["end"]
    )


@pytest.mark.without_ray
def test_a_booking_for_later_is_loaded_ahead_and_only_its_keys_use_it(server, tenant):
    (key,) = tenant.http.get("/api/v1/keys").json()["data"]
    other_key = server.http(server.api.post(f"/api/v1/tenants/{tenant.name}/keys", json={}).json()["key"])
    arguments = ("book", "cold", "--start", "in 8s", "--duration", "1h", "--key", key["id"], "--wait")
    said = server.cli(*arguments, key=tenant.key)
    assert said.index("Price  3.60") < said.index("Booked bk_")
    (booking,) = tenant.http.get("/api/v1/bookings").json()["data"]
    assert (booking["state"], tier(tenant.chat("cold"))) == ("active", "gpu")
    assert tier(other_key.post("/v1/completions", json={"model": "cold", "prompt": "Hi", "max_tokens": 1})) == "spot"

    longer = server.cli("extend", booking["id"], "30 minutes", "--json", key=tenant.key)
    assert (longer["price_nanos"], longer["start"]) == (5_400_000_000, booking["start"])
    charged = tenant.cancel(booking)["charged_nanos"]
    lines = list(csv.DictReader(server.cli("statement", booking["id"], "--csv", key=tenant.key).splitlines()))
    assert sum(int(line["nanos"]) for line in lines) == charged
    assert "1 request in all" in server.cli("statement", booking["id"], key=tenant.key)


def test_a_seat_has_its_stream_while_spot_work_fills_the_rest(server, tenant):
    fastest = until(lambda: tenant.http.get("/api/v1/availability?model=sim").json()["seat_tokens_per_s"])
    assert tenant.ask_to_book("sim", kind="seat", tokens_per_s=fastest + 1).json()["error"]["code"] == "seat_too_large"
    seat = server.cli("book", "sim", "--tokens-per-s", "1.5", "--duration", "2h", "--json", key=tenant.key)
    assert (seat["state"], seat["price_nanos"], tier(tenant.chat("sim"))) == ("active", 30_000_000, "seat")
    assert tenant.http.get("/api/v1/availability?model=sim").json()["gpus"] == 1

    rival = server.tenant()
    with ThreadPoolExecutor(1) as pool, rival.stream("sim", 90_000) as flood:
        queued = pool.submit(rival.chat, "sim")
        with tenant.stream("sim", 90_000) as mine:
            assert [mine.response.headers[f"x-slotbook-{name}"] for name in ("tier", "queue-reason")] == [
                "seat",
                "none",
            ]
            flood.close()
            assert (tier(queued.result()), tier(tenant.chat("sim"))) == ("spot", "spot")


@pytest.mark.without_ray
@pytest.mark.parametrize(
    ("overflow", "served_as", "counted_in"), [("spot", "spot", "overflowed"), ("wait", "seat", "waited")]
)
def test_a_statement_advises_the_seat_that_takes_a_prompt_which_was_too_long(
    server, tenant, overflow, served_as, counted_in
):
    def book(*size):
        terms = ("--tokens-per-s", "1.5", "--overflow", overflow, *size)
        return server.cli("book", "sim", *terms, "--duration", "1h", "--json", key=tenant.key)

    def send(words):
        return tier(
            tenant.http.post("/v1/completions", json={"model": "sim", "prompt": "hi " * words, "max_tokens": 1})
        )

    def statement():
        return tenant.http.get(f"/api/v1/bookings/{seat['id']}/statement").json()

    seat = book("--prompt-tokens", "100")
    assert [send(10), send(1000)] == ["seat", served_as]
    until(lambda: statement()["delivered"]["requests"] == 2)
    assert statement()["delivered"][f"{counted_in}_by_reason"]["prompt_tokens"] == 1
    tenant.cancel(seat)

    said = server.cli("statement", seat["id"], key=tenant.key)
    book(*said.partition("Book it with")[2].splitlines()[0].split())
    assert [send(10), send(1000)] == ["seat", "seat"]


@pytest.mark.without_ray
def test_a_series_is_typed_in_a_zone_and_refused_whole(server, tenant):
    def book(model, *more, check=True):
        window = ("--start", "tomorrow 9:00", "--duration", "1.5h", "--timezone", "America/New_York")
        return server.cli("book", model, *window, *more, key=tenant.key, check=check)

    assert "09:00:00 E" in book("pair", "--repeat", "daily", "--count", "3", "--dry-run")
    first = book("pair", "--repeat", "weekly", "--count", "3", "--json")
    days = [occurrence["start"][:10] for occurrence in first["occurrences"]]
    assert f"on {days[0]}, {days[1]}." in book("sim", "--repeat", "daily", "--count", "10", check=False)
    assert "10:30:" in book("pair", check=False).partition("Here that is")[2]
    assert server.cli("cancel", first["id"], "--series", key=tenant.key).count("cancelled") == 3


@pytest.mark.without_ray
def test_maintenance_empties_a_device_and_a_booking_on_it_is_credited(server, tenant):
    booking = tenant.book("sim")
    (device,) = booking["devices"]
    block = server.cli("maintenance", "add", device, "--duration", "1h", "--reason", "a fan", "--json")
    assert [affected["id"] for affected in block["affected"]] == [booking["id"]]
    until(lambda: not next(found for found in server.devices() if found["id"] == device)["engines"])
    assert booking["id"] in server.cli("maintenance", "list")

    server.cli("maintenance", "remove", block["id"])
    assert tier(tenant.chat("sim")) == "gpu"
    statement = tenant.http.get(f"/api/v1/bookings/{booking['id']}/statement").json()
    assert (statement["credited_nanos"] > 0, "maintenance" in statement["lines"][1]["text"]) == (True, True)


def test_a_limit_is_set_by_command_and_named_in_the_refusal(server, tenant):
    version = server.cli("capacity", "set", "longest_booking=2 hours", "--json")["version"]
    try:
        assert f"longest_booking, in version {version}" in tenant.ask_to_book("sim", "3h").text
    finally:
        assert server.cli("capacity", "set", "longest_booking=none", "--json")["longest_booking"] is None
