"""Serve replaces a gateway whose loop has stopped."""

import os

from tests.support.server import Server
from tests.support.waiting import until

# Every process runs this as it starts. The one whose id names a file gets a bug that stops its reports.
PLANTED_BUG = """
import asyncio, os, sys, threading, time

def stop(*_):
    raise asyncio.CancelledError

def plant():
    while not os.path.exists(os.path.join(os.path.dirname(__file__), str(os.getpid()))):
        time.sleep(0.2)
    sys.modules["serve_app.routing.dispatcher"].Dispatcher.loads = stop

threading.Thread(target=plant, daemon=True).start()
"""


def test_a_gateway_whose_loop_has_stopped_is_replaced_and_its_usage_is_billed(tmp_path):
    (bug := tmp_path / "bug").mkdir()
    (bug / "sitecustomize.py").write_text(PLANTED_BUG)
    env = {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(bug), os.environ.get("PYTHONPATH")])),
        "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "0",
    }
    with Server(tmp_path, {"models": [{"name": "sim", "engine": "simulated"}]}, env=env) as server:
        tenant, gateway = server.start().tenant(), server.actor("ServeReplica")
        tenant.chat("sim").raise_for_status()
        (bug / str(gateway.pid)).touch()
        until(lambda: not gateway.is_running() and tenant.http.get("/readyz").is_success)
        tenant.chat("sim").raise_for_status()
        assert tenant.usage()["requests"] == 2
    assert "has stopped reporting to the ledger" in (server.state / "logs/gateway.jsonl").read_text()
