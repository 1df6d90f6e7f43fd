"""A deployment under load is upgraded to another build and taken back again, as the manual says to do it."""

import json
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.support.locations import ROOT
from tests.support.next_build import MARK, install_next_build
from tests.support.server import HI
from tests.support.waiting import until
from tests.system.nodes.conftest import CONFIG, SIM

SPOT = SIM | {"name": "spot", "min_replicas": 1, "slots": 4}
LONG = 400
ACTORS = ("ray::Ledger", "ray::ModelCache", "ray::RuntimeOwner", "ray::ServeReplica")


class Load:
    """Each kind of work is repeated in a thread of its own, by clients that never try again."""

    def __init__(self, deployed, tenant):
        self.done, self.slowest_s, self.failures, self.tokens = Counter(), Counter(), [], []
        self._deployed, self._tenant, self._stop = deployed, tenant, threading.Event()
        self._kinds = {
            "booked chat": lambda: self._chat(tenant, "sim", "gpu"),
            "spot chat": lambda: self._chat(tenant, "spot", "spot"),
            "booked stream": lambda: self._stream("sim"),
            "spot stream": lambda: self._stream("spot"),
            "background run": self._background_run,
            # A new tenant takes two writes of the ledger, and its first request a lease.
            "new tenant": lambda: self._chat(deployed.tenant(credit="1"), "spot", "spot"),
        }

    def __enter__(self):
        self._threads = ThreadPoolExecutor(len(self._kinds))
        for kind in self._kinds:
            self._threads.submit(self._repeat, kind)
        return self

    def __exit__(self, *error):
        self._stop.set()
        self._threads.shutdown()
        print(f"Done: {dict(self.done)}. The slowest, in seconds: {dict(self.slowest_s)}.", *self.failures, sep="\n")

    def _repeat(self, kind):
        while not self._stop.wait(1 if kind == "new tenant" else 0.2):
            began_s = time.monotonic()
            try:
                self._kinds[kind]()
            except Exception as error:
                self.failures.append(f"{time.strftime('%X')} {kind}: {error!r}")
            self.done[kind] += 1
            self.slowest_s[kind] = max(self.slowest_s[kind], round(time.monotonic() - began_s, 1))

    def _chat(self, tenant, model, tier):
        answer = tenant.chat(model)
        assert (answer.status_code, answer.headers.get("x-slotbook-tier")) == (200, tier), answer.text
        self.tokens += [3] * (tenant is self._tenant)

    def _stream(self, model):
        """It may not be continued, so it ends whole only if neither its engine nor either gateway is interrupted."""
        body = {"model": model, "messages": HI, "max_tokens": LONG, "stream": True}
        body["stream_options"] = {"include_usage": True}
        answer = self._tenant.http.post("/v1/chat/completions", json=body, headers={"x-slotbook-continuation": "off"})
        *_, last, done = answer.text.strip().split("\n\n")
        assert done == "data: [DONE]"
        assert json.loads(last.removeprefix("data: ")).get("usage", {}).get("completion_tokens") == LONG, last
        self.tokens.append(LONG)

    def _background_run(self):
        responses = self._tenant.openai.responses
        run = responses.create(model="sim", input="Hi", max_output_tokens=LONG, background=True)
        while (run := responses.retrieve(run.id)).status in ("queued", "in_progress"):
            time.sleep(0.5)
        assert run.usage.output_tokens == LONG, run.error
        self.tokens.append(LONG)


def processes(deployed, *titles):
    return {process for node in deployed.ray.nodes for title in titles for process in node.processes(title)}


def test_streams_finish_and_nothing_is_refused_restarted_or_billed_wrongly(deployed, tenant, booking, tmp_path):
    config, log = CONFIG | {"models": [SIM, SPOT]}, deployed.ray.folder / "upgrade.log"
    install_next_build(environment := tmp_path / "next")
    assert "Slotbook is ready" in deployed.deploy(config)
    until(lambda: tenant.chat("spot").status_code == 200)
    engines, actors = processes(deployed, "cluster.engines.simulator"), processes(deployed, *ACTORS)
    before, began_s = tenant.usage(), time.monotonic()

    with Load(deployed, tenant) as load:
        file = deployed.ray.config_file("next", config)
        deployed.ray.spawn("upgrade", "env", f"SLOTBOOK_ENV={environment}", ROOT / "configs/keep-driver.sh", file)
        until(lambda: any(word in log.read_text() for word in ("Slotbook is ready", "Error", "failed")), 400)
        print(log.read_text(), f"The upgrade took {time.monotonic() - began_s:.0f} s.")
        assert "Slotbook is ready" in log.read_text()
        until(lambda: not processes(deployed, *ACTORS) & actors)
        assert all(MARK in deployed.api.get("/console", follow_redirects=True).text for _ in range(12))

        assert "Slotbook is ready" in deployed.deploy(config)
        assert all(MARK not in deployed.api.get("/console", follow_redirects=True).text for _ in range(12))

    assert load.failures == []
    assert len(load.done) == 6
    assert processes(deployed, "cluster.engines.simulator") == engines
    after = tenant.usage()
    assert after["requests"] - before["requests"] == len(load.tokens)
    assert after["output_tokens"] - before["output_tokens"] == sum(load.tokens)
    statement = tenant.http.get(f"/api/v1/bookings/{booking['id']}/statement").json()
    assert statement["delivered"]["interrupted_requests"] == 0
    # The moment in which its node changes gateways is credited, once for each direction.
    assert [line["item"] for line in statement["lines"]].count("downtime") == 2
    assert deployed.faults() == ""
    assert "Slotbook is ready" in deployed.deploy(CONFIG)
    until(lambda: len(processes(deployed, "cluster.engines.simulator")) == 1)
