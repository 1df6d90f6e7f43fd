"""A `slotbook up` that never becomes ready says why, and leaves no process behind."""

from tests.support.server import Server
from tests.support.waiting import until


def config(**keys):
    return {"models": [{"name": "sim", "engine": "simulated", **keys}]}


def test_an_engine_that_will_not_start_shows_why(tmp_path):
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
