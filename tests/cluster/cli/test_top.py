"""These tests run `slotbook top` in a real pseudo-terminal, against a real gateway."""

import os
import re
import signal
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from rich.cells import cell_len

from cluster.cli.local_server import LocalServer
from cluster.cli.top.panes import Pane, PaneRow
from cluster.cli.top.screen import Screen, heading
from cluster.cli.top.traffic import ModelTraffic, TrafficTracker
from cluster.common.metrics import MetricSample
from cluster.common.paths import RUN_FOLDERS
from serve_app.metrics.catalog import as_text
from tests.support.builders import gpu, model
from tests.support.server import SLOTBOOK
from tests.support.standalone import Standalone
from tests.support.terminal import Terminal

TOP = (SLOTBOOK, "top", "--interval", "0.2")
PRICES = {"gpu_hour": "3600"}
HOSTILE = "\x1b]0;title\x07\x1b[5m\x9b2J\r\n\u202e[/b][blink]:zap:"


def row(screen, start):
    return next((line for line in screen.split("\n") if line.startswith(start)), "")


def test_it_follows_queues_speed_bookings_earnings_and_a_crash(paths):
    models = [model("shared", slots=1), model("own", min_replicas=0)]
    with (
        Standalone(paths, [gpu("gpu-a"), gpu("gpu-b")], models=models, prices=PRICES) as server,
        Terminal(TOP, server.env(), lines=50) as top,
        ThreadPoolExecutor() as threads,
    ):
        top.shows("2/2 devices ready", "earned 0.00 today")
        tenant = server.tenant()
        (made, *_) = server.api.get("/api/v1/audit").json()["data"]
        top.shows(f"{made['by_name']}: {made['summary']}")
        with tenant.stream("shared", max_tokens=2000):
            queued = threads.submit(tenant.chat, "shared", 30)
            top.until(lambda shown: re.search(r"ready +1/1 +1 \(\d+s\)", row(shown, "shared")))
        assert queued.result().status_code == 200
        top.until(lambda shown: re.search(r" 0/1 +0 +[1-9]\d* +\d+\.\d +\d+\.\d\ds", row(shown, "shared")))

        booking = tenant.book("own", "30m")
        top.until(lambda shown: re.search(rf"(29|28)m\d+s +active +{tenant.name} +own", row(shown, booking["id"])))
        top.until(lambda shown: re.search(rf"own +0/4 .* [1-9][\d.]+ +{tenant.name}", row(shown, "gpu-b")))

        os.kill(server.engines("shared")[0]["pid"], signal.SIGKILL)
        top.shows("Engine shared@gpu-a is ready. Generation 2.")
        tenant.cancel(booking)
        assert not row(top.shows(f"Booking {booking['id']} of {tenant.name} is cancelled."), booking["id"])
        top.type("q")
        assert (top.exit_status(), top.modes) == (0, top.modes_before)


def test_it_outlives_a_restart_that_changes_the_local_key(paths):
    def register():
        LocalServer(server.url, str(paths.state), os.getpid(), key=server.local_key).register(Path(folder), None)

    with (
        Standalone(paths, [gpu("gpu-a")], models=[]) as server,
        tempfile.TemporaryDirectory(prefix=RUN_FOLDERS.name, dir=RUN_FOLDERS.parent) as folder,
    ):
        register()
        with Terminal(TOP, server.env(key="")) as top:
            top.shows("gpu-a")
            server.stop()
            assert row(top.shows("Trying again."), "gpu-a")
            server.start()
            register()
            top.until(lambda shown: "Slotbook answers again." in shown and "Trying again." not in shown)
            top.type("\x03")
            assert (top.exit_status(), top.modes, top.screen.cursor.hidden) == (0, top.modes_before, False)
    ended = subprocess.run(TOP, env=server.env(), capture_output=True, text=True)
    assert (ended.returncode, ended.stderr.startswith("Error: Cannot reach Slotbook")) == (1, True)


def test_500_devices_scroll_in_a_small_terminal_and_a_pipe_gets_them_all(paths):
    with Standalone(paths, [gpu(f"gpu-{number:03}") for number in range(500)], models=[]) as server:
        with Terminal(TOP, server.env(), 80, 24) as top:
            top.shows("500/500 devices ready", "of 500", "MODELS", "BOOKINGS", "LOG", "q: quit")
            top.type("\t\t\x1b[6~j")
            top.shows("DEVICES 22-41 of 500", "gpu-021")
            top.type(" " * 30)
            top.shows("DEVICES 481-500 of 500", "gpu-499")
            top.resize(30, 6)
            top.shows("DEVICES 481-482 of 500", "q: quit")
            top.process.terminate()
            assert (top.exit_status(), top.modes) == (0, top.modes_before)
        piped = subprocess.run(TOP, env=server.env() | {"FORCE_COLOR": "1"}, capture_output=True, text=True, check=True)
    assert len(re.findall(r"^gpu-\d+ +ready .* Simulated GPU$", piped.stdout, re.M)) == 500
    assert "\x1b" not in piped.stdout


def test_a_tenant_sees_its_own_bookings_and_money(paths):
    with Standalone(paths, [gpu("gpu-a"), gpu("gpu-b")], models=[model(min_replicas=0, max_replicas=2)]) as server:
        tenant, other = server.tenant(credit="12.50"), server.tenant()
        own, others = tenant.book("m"), other.book("m")
        with Terminal(TOP, server.env(tenant.key)) as top:
            tenant.chat("m", max_tokens=7).raise_for_status()
            shown = top.until(lambda shown: re.search(r"^m +gpu +0.00 +1 +\d+ +0 +7$", shown, re.M))
    assert ("balance 12.50" in shown, own["id"] in shown, others["id"] in shown) == (True, True, False)


def test_names_stay_text_in_every_command_that_shows_them(paths):
    devices = [gpu("gpu-\x1b[5m[blink]", node=f"node{HOSTILE}", type=f"type{HOSTILE}")]
    with Standalone(paths, devices, models=[model()]) as server:
        booking = server.tenant().book("m")
        with Terminal(TOP, server.env(), 250) as top:
            shown = top.shows("gpu- [5m[blink]", "type ]0;title  [5m 2J   [/b][blink]:zap:")
            assert row(shown, "gpu-").count(":zap:") == 2
            # It comes from the audit log.
            assert "node ]0;title  [5m 2J   [/b][blink]:zap:" in shown.partition("LOG")[2]
            assert (top.screen.title, b"\x1b[5m" in top.raw, "\u202e".encode() in top.raw) == ("", False, False)
        for command in ("status", "status --json", "earnings --csv"):
            with Terminal([SLOTBOOK, *command.split()], server.env(), 250) as terminal:
                assert terminal.exit_status() == 0
                # These are the command's own bold headings.
                written = re.sub(r"\x1b\[[01]m|\r\n", "", terminal.raw.decode())
                assert (written.isprintable(), "[blink]" in written) == (True, True), command
                if command == "status":
                    assert re.search(rf":zap: +ready .* {booking['id']} +node", row(terminal.text, "gpu-"))


@pytest.mark.parametrize("focused", [None, 0, 1, 2])
def test_it_fits_every_size(focused):
    rows = [PaneRow(("模型" * 30, number, "word " * 50)) for number in range(100)]
    panes = [Pane("many", (">n", ""), rows, ""), Pane("none", (), [], "Empty."), Pane("one", (">n", ""), rows[:1], "")]
    for width in (1, 7, 21, 40, 80, 300):
        for height in (1, 2, 3, 5, 8, 9, 15, 60):
            lines = Screen(focused).draw(heading("title " * 99, ["a"], None), panes, width, height).plain.split("\n")
            assert (len(lines), max(map(cell_len, lines)) <= width) == (height, True)


def test_speed_counts_no_token_twice_across_silence_and_restarts():
    def speed(at_s, **nodes):
        samples = [MetricSample("gateway_up", (node,), int(tokens is not None)) for node, tokens in nodes.items()]
        for node, tokens in nodes.items():
            if tokens is not None:
                samples += [
                    MetricSample("tokens_total", (node, "m", "spot", way), tokens) for way in ("input", "output")
                ]
        return traffic.read(as_text(samples).decode(), at_s)["m"]

    traffic = TrafficTracker()
    assert speed(0, a=1000, b=9000) == ModelTraffic()
    assert speed(20, a=1200, b=9400).tokens_per_s == 30
    assert (speed(40, a=1400, b=None).tokens_per_s, traffic.silent_nodes) == (10, ["b"])
    assert speed(60, a=1600, b=9900).tokens_per_s == 10
    assert speed(80, a=100, b=9900).tokens_per_s == 5
