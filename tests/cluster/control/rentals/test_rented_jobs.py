"""A real gateway with no GPU rents jobs from the stand-in of the Jobs API, each of which really runs `join`."""

import csv
import json
from contextlib import closing
from datetime import timedelta

from typer.testing import CliRunner

from cluster.cli.main import app
from cluster.common.clock import utc_now
from tests.support.fake_jobs import TOKEN, FakeJobs, renting
from tests.support.joined import Joined
from tests.support.local_http import free_port
from tests.support.renting import CPU
from tests.support.standalone import Standalone
from tests.support.waiting import until


def test_a_job_whose_reply_was_lost_serves_a_queue_and_a_booking_and_ends_when_idle(paths, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_JOBS_TOKEN", TOKEN)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    with closing(FakeJobs(tmp_path / "jobs")) as hub:
        hub.faults, port = ["lost"], free_port()
        url, models = f"http://127.0.0.1:{port}", [{"name": "m", "engine": "simulated"}]
        server = Standalone(paths, [CPU], models=models, **renting(url, hub, trusted=False, max_machines=2))
        server.port, server.config_file = port, tmp_path / "slotbook.yaml"

        def cli(*arguments):
            done = CliRunner().invoke(app, arguments, env=server.env())
            return str(done.exception or done.output)

        with server:
            tenant = server.tenant()
            server.api.patch(f"/api/v1/tenants/{tenant.name}", json={"untrusted_hosts": True}).raise_for_status()
            until(lambda: "a machine may be rented" in tenant.chat("m").text)
            until(lambda: tenant.chat("m").status_code == 200)
            (job,) = hub.jobs.values()
            name = job["labels"]["slotbook-host"]
            assert all(text in cli("rental", "list") for text in (name, "joined", "m needs", "4.80 of 100.00"))
            assert 'slotbook_rentals{state="joined"} 1.0' in server.api.get("/metrics").text
            assert tenant.http.get("/api/v1/rentals").status_code == 403

            with Joined(tmp_path / "second") as second:
                second.join(server.url, "--simulate", "1", token=job["secrets"]["SLOTBOOK_JOIN_TOKEN"])
                assert until(second.process.poll) == 78

            late = tenant.ask_to_book("m", "2h", start=(utc_now() + timedelta(hours=3)).isoformat())
            assert late.json()["error"]["code"] == "no_device_in_service"
            booking = tenant.book("m")
            assert booking["id"] in cli("rental", "end", name)
            tenant.cancel(booking)
            server.config_file.write_text(
                json.dumps({"models": models} | renting(url, hub, trusted=False, max_machines=2, idle_for="1s"))
            )
            assert "rent.idle_for" in cli("reload")
            until(lambda: server.api.get("/api/v1/rentals").json()["data"][0]["state"] == "ended")
            assert (hub.running(), len(hub.jobs), server.api.get("/api/v1/hosts").json()["data"]) == ([], 1, [])
            assert "it was idle" in cli("rental", "list") and "is ended" in cli("rental", "end", name)
            rows = csv.DictReader(cli("earnings", "--csv", "--node", name).splitlines())
            cost = server.api.get("/api/v1/rentals").json()["data"][0]["cost_nanos"]
            assert sum(int(row["rent_nanos"]) for row in rows) == cost > 0
