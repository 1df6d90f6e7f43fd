"""The locustfile runs against a real server, and reports each kind of user by tier."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.waiting import PATIENCE_S, until

LOCUSTFILE = Path(__file__).parents[3] / "loadtest/locustfile.py"


def locust(server, folder, users, *options, **keys):
    """Runs locust, which exits 1 if any request fails, and returns the count in each row of its statistics."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("LOCUST_")}
    env |= {f"LOCUST_{name.upper()}": key for name, key in keys.items()}
    command = [sys.executable, "-m", "locust", "-f", LOCUSTFILE, "--host", server.url, "--headless", "--json"]
    command += ["--users", str(users), "--spawn-rate", str(users), "--requests-each=2", "--answer-tokens=6", *options]
    done = subprocess.run(command, env=env, cwd=folder, capture_output=True, text=True, timeout=PATIENCE_S)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr + done.stdout
    return {(row["name"], row["method"]): row["num_requests"] for row in json.loads(done.stdout)}


@pytest.fixture
def embedder(server):
    model = {"name": "embedder", "engine": "simulated", "task": "embed", "gpus": 0}
    server.api.post("/api/v1/models", json=model).raise_for_status()
    yield model["name"]
    server.api.delete(f"/api/v1/models/{model['name']}").raise_for_status()
    until(lambda: all(engine["model"] != model["name"] for device in server.devices() for engine in device["engines"]))


@pytest.mark.without_ray
def test_every_kind_of_user_reports_by_tier(server, tenant, embedder, tmp_path):
    until(lambda: any(engine["profile"] for engine in server.engines("sim")))
    seat = tenant.ask_to_book("sim", kind="seat", tokens_per_s=1, overflow="wait").raise_for_status().json()
    tenant.booking_in("active", seat)

    models = ("--model=sim", f"--embedding-model={embedder}")
    rows = locust(server, tmp_path, 9, *models, seat_key=tenant.key, spot_key=server.tenant().key)

    expected = {("embedding", "POST"): 2, ("embedding as spot", "tokens/s"): 2}
    for kind, tier, count in [("seat", "seat", 2), ("spot", "spot", 12), ("long-context", "spot", 2)]:
        expected |= {(f"{kind} as {tier}", metric): count for metric in ("first token, ms", "tokens/s")}
        expected[kind, "POST"] = count
    assert rows == expected


@pytest.mark.without_ray
def test_users_without_a_key_or_a_model_are_left_out(server, tenant, tmp_path):
    rows = locust(server, tmp_path, 2, "--model=sim", "--long-tokens=0", spot_key=tenant.key)
    assert {name for name, _ in rows} == {"spot", "spot as spot"}
