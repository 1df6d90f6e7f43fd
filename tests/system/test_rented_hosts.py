"""Under a real `slotbook up`, a rented job outlives the ledger's process, and ends with `up`."""

import json
from contextlib import closing

from tests.support.fake_jobs import TOKEN, FakeJobs, renting
from tests.support.server import Server
from tests.support.waiting import until


def test_a_rented_job_outlives_the_ledger_and_ends_with_up(tmp_path):
    environment = {"HF_JOBS_TOKEN": TOKEN, "NO_PROXY": "127.0.0.1", "HF_HUB_OFFLINE": "0"}
    with closing(FakeJobs(tmp_path / "jobs")) as hub, Server(tmp_path, {}, env=environment) as server:
        config = {"models": [{"name": "m", "engine": "simulated", "min_replicas": 0}], "cluster": {"book_cpus": False}}
        (tmp_path / "slotbook.yaml").write_text(json.dumps(config | renting(server.url, hub)))
        tenant = server.start().tenant()
        until(lambda: tenant.chat("m").is_success or hub.jobs)
        server.actor("Ledger").kill()
        until(lambda: tenant.chat("m").is_success)
        assert (server.stop(), len(hub.jobs), hub.running()) == (0, 1, [])
        assert "may run until" not in server.output
