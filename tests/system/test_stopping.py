"""However `up` ends, it leaves no process behind."""

import shutil

import openai
import pytest

from cluster.common.paths import Paths
from tests.support.seaweed import BUCKET, CREDENTIALS, seaweed
from tests.support.server import Server
from tests.support.waiting import until


def config(**keys):
    return {"models": [{"name": "sim", "engine": "simulated", "context": 100_000, **keys}]}


def in_bucket(endpoint):
    return {"ledger": {"url": f"s3://{BUCKET}/slotbook", "endpoint": endpoint}}


def test_one_signal_lets_running_requests_finish_and_a_second_cuts_them_short(tmp_path):
    # On this address Serve's own proxy stands in for HAProxy, so that is tested too.
    with Server(tmp_path, config() | {"gateway": {"drain_timeout": "10m"}}, host="127.0.0.2") as server:
        tenant = server.start().tenant()
        short, endless = tenant.stream("sim", 300), tenant.stream("sim", 90_000)
        server.process.terminate()
        until(lambda: tenant.http.get("/readyz").status_code == 503)
        assert tenant.chat("sim").json()["error"]["code"] == "draining"
        assert list(short)[-1].choices[0].finish_reason == "length"

        server.press_ctrl_c()
        with pytest.raises(openai.APIError, match="Slotbook is stopping"):
            list(endless)
        assert server.process.wait() == 0
        assert (server.processes(), "Traceback" in server.output) == (set(), False)
        assert not Paths.find(server.state).run.exists()


def test_after_sigkill_nothing_is_left_and_nothing_acknowledged_is_lost(tmp_path):
    with (
        seaweed(tmp_path) as endpoint,
        Server(tmp_path, config() | in_bucket(endpoint), "--simulate", "1", env=CREDENTIALS) as server,
    ):
        tenant = server.start().tenant()
        booking = tenant.book("sim")
        tenant.chat("sim").raise_for_status()
        server.process.kill()
        until(lambda: not server.processes())

        shutil.rmtree(server.state / "projection")
        server.start()
        assert tenant.booking_in("active", booking)["end"] == booking["end"]
        assert (tenant.usage()["requests"], tenant.chat("sim").headers["x-slotbook-tier"]) == (1, "gpu")
        statement = tenant.http.get(f"/api/v1/bookings/{booking['id']}/statement").json()
        assert [line["text"] for line in statement["lines"][:2]] == ["Booked", "Down: Slotbook was stopped"]

        server.processes("raylet/raylet ").pop().kill()
        assert (server.process.wait(), server.processes()) == (1, set())
        assert "Error: Ray's raylet died" in server.output


def test_an_engine_that_will_not_start_shows_its_last_lines(tmp_path):
    with Server(tmp_path, config(engine_args=["--no-such-flag"])) as server:
        assert server.launch().process.wait() == 1
        assert "exited with code 2 while starting" in (message := server.output.partition("Error: ")[2])
        assert "unrecognized arguments: --no-such-flag" in message
        assert (server.processes(), "Traceback" in server.output) == (set(), False)


def test_ctrl_c_while_ray_starts(tmp_path):
    with Server(tmp_path, config()) as server:
        server.launch()
        until(lambda: server.processes("gcs/gcs_server"))
        server.stop()
        assert (server.processes(), "Traceback" in server.output) == (set(), False)
