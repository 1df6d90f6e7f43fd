"""A tenant books bare GPUs with the commands and the API, on real owners of simulated GPUs."""

import os

from cluster.common.units import GIB
from cluster.devices.simulated import memory_folder, take_memory
from tests.support.builders import gpu, model
from tests.support.standalone import Standalone
from tests.support.waiting import until


def test_gpus_are_emptied_named_measured_and_given_back(paths, slotbook, monkeypatch):
    with Standalone(paths, [gpu("a"), gpu("b")], models=[model("m")], prices={"gpu_hour": "3.60"}) as server:
        tenant = server.tenant(credit="100")
        for name, value in server.env(tenant.key).items():
            monkeypatch.setenv(name, value)
        assert "not both" in slotbook("book", "m", "--gpus", 1, "--duration", "1h", ok=False)
        assert "GPUs   2, on one node" in slotbook("book", "--gpus", 2, "--duration", "5m", "--dry-run")
        said = slotbook("book", "--gpus", 2, "--duration", "5m")
        assert "CUDA_VISIBLE_DEVICES=a,b" in said and "It ends at" in said and not server.engines("m")

        (booking,) = server.api.get("/api/v1/bookings").json()["data"]
        address = f"/api/v1/bookings/{booking['id']}"
        take_memory(folder := memory_folder(paths.run, "a"), 3 * GIB)
        until(lambda: server.api.get("/api/v1/devices").json()["data"][0]["memory_used_bytes"])
        assert "booked" in tenant.chat("m").text
        slotbook("cancel", booking["id"])
        (folder / str(os.getpid())).unlink()
        until(lambda: server.api.get(f"{address}/statement").json()["gpu_use"])
        assert "The fullest had 3.0 GiB" in slotbook("statement", booking["id"])
        assert "bare" in slotbook("usage") and 'tier="bare"' in server.api.get("/metrics").text
        until(lambda: tenant.chat("m").is_success)

        for terms, cause in (
            ({"kind": "bare"}, "needs `gpus`"),
            ({"kind": "bare", "gpus": 1, "model": "m"}, "takes no `model`"),
            ({"kind": "bare", "gpus": 1, "tokens_per_s": 5}, "`tokens_per_s`"),
            ({"kind": "bare", "gpus": 0}, "gpus"),
            ({"model": "m", "gpus": 1}, "takes `gpus`"),
            ({"model": ""}, "model"),
            ({}, "Name a `model`"),
        ):
            answer = server.api.post("/api/v1/quotes", json={"tenant": tenant.name, "duration": "1h"} | terms)
            assert answer.status_code == 400 and cause in answer.json()["error"]["message"]
