"""Commands show a change before they make it, and make it only as it was shown."""

import json
import re
from datetime import UTC, datetime, timedelta

import pytest
from typer.testing import CliRunner

from cluster.cli import bookings, capacity, confirm
from cluster.cli.main import app
from cluster.common.paths import Paths
from tests.support.builders import gpu, model
from tests.support.standalone import OPERATOR_KEY, Standalone


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("confirm")
    devices, models = [gpu("a", "one"), gpu("b", "two")], [model("m", min_replicas=0)]
    terms = {"prices": {"gpu_hour": "4"}, "capacity": {"gpus_at_once": 2}}
    with Standalone(Paths(folder, folder / "cache"), devices, models=models, **terms) as server:
        yield server


def run(server, *arguments, key=OPERATOR_KEY, **options):
    done = CliRunner().invoke(app, arguments, env=server.env(key), **options)
    return done.exit_code == 0, done.output + str(done.exception or "")


def code_of(server, *arguments, key=OPERATOR_KEY):
    return json.loads(run(server, *arguments, "--dry-run", "--json", key=key)[1])["confirmation"]


def in_days(days):
    return (datetime.now(UTC) + timedelta(days)).isoformat(timespec="seconds")


def set_fee(server, percent):
    server.api.patch("/api/v1/capacity", json={"cancel_notice": "30d", "cancel_fee_percent": percent})


def test_terms_that_change_between_the_quote_and_the_booking_are_shown_and_not_accepted(server, monkeypatch):
    tenant, note = server.tenant(), confirm.note
    set_fee(server, 10)
    monkeypatch.setattr(confirm, "note", lambda text: (note(text), set_fee(server, 90)))
    succeeded, said = run(server, "book", "m", "--duration", "1h", "--start", in_days(1), key=tenant.key)
    assert (succeeded, "costs 10%" in said, "costs 90%" in said, "--confirm" in said) == (False, True, True, True)
    assert tenant.http.get("/api/v1/bookings").json()["data"] == []


def test_a_dry_runs_code_holds_an_extension_and_a_cancellation_to_what_it_showed(server):
    tenant = server.tenant()
    set_fee(server, 50)
    repeat = {"days": "daily", "count": 4, "timezone": "UTC"}
    first = tenant.ask_to_book("m", "2h", start=in_days(2), repeat=repeat).json()["id"]
    cancel, extend = ("cancel", first, "--series"), ("extend", first, "1h")
    assert "4 bookings\nFee    16.00" in run(server, *cancel, "--dry-run", key=tenant.key)[1]
    to_cancel, to_extend = (code_of(server, *command, key=tenant.key) for command in (cancel, extend))

    assert "4.00 more, and 12.00 in all" in run(server, *extend, "--dry-run", key=tenant.key)[1]
    assert run(server, *extend, "--confirm", to_extend, key=tenant.key)[0]
    assert not run(server, *extend, "--confirm", to_extend, key=tenant.key)[0]
    succeeded, said = run(server, *cancel, "--confirm", to_cancel, key=tenant.key)
    assert (succeeded, "Fee    18.00" in said) == (False, True)
    assert run(server, *cancel, "--confirm", said.split()[-1].rstrip("."), key=tenant.key)[0]
    assert sum(one["charged_nanos"] for one in tenant.http.get("/api/v1/bookings").json()["data"]) == 18 * 10**9


@pytest.mark.parametrize("command", ["maintenance add one --duration 20d", "drain one --no-wait"])
def test_a_booking_made_since_the_dry_run_is_named_and_a_person_is_asked_again(server, monkeypatch, command):
    tenant, code = server.tenant(), code_of(server, *command.split())
    booking = tenant.ask_to_book("m", start=in_days(10), prefer_device="a").json()
    monkeypatch.setattr(confirm, "_can_ask", lambda: True)
    for answer, device in (("n", "a"), ("y", "b")):
        succeeded, said = run(server, *command.split(), "--confirm", code, input=answer)
        assert (succeeded, f"Booking {booking['id']} of {tenant.name}" in said) == (answer == "y", True)
        assert tenant.http.get(f"/api/v1/bookings/{booking['id']}").json()["devices"] == [device]
    tenant.cancel(booking)
    server.api.delete("/api/v1/nodes/one/drain")
    for block in server.api.get("/api/v1/maintenance").json()["data"]:
        server.api.delete(f"/api/v1/maintenance/{block['id']}")


@pytest.mark.parametrize("command", ["book m --tenant {}", "maintenance add two"])
def test_the_advice_on_confirming_works_for_a_start_that_is_counted_from_now(server, monkeypatch, command):
    typed = *command.format(server.tenant().name).split(), "--start", "in 40 days", "--duration", "1h"
    code = code_of(server, *typed)
    for minutes, options in enumerate((["--dry-run"], ["--confirm", code]), 1):
        for module in (bookings, capacity):
            monkeypatch.setattr(module, "utc_now", lambda late=minutes: datetime.now(UTC) + timedelta(hours=2 * late))
        advice = re.search(r"(--start \S+ )?--confirm \w+", run(server, *typed, *options)[1])[0]
        monkeypatch.undo()
        assert run(server, *typed, *advice.split())[0]
    for made in server.api.get("/api/v1/maintenance").json()["data"]:
        server.api.delete(f"/api/v1/maintenance/{made['id']}")


def test_planning_maintenance_prints_only_its_id_for_a_script(server):
    arguments = ["maintenance", "add", "two", "--start", in_days(50), "--duration", "1h"]
    printed = CliRunner().invoke(app, arguments, env=server.env()).stdout
    assert run(server, "maintenance", "remove", printed.strip())[0]
