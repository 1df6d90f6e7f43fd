"""A real `slotbook join` against a real gateway, ledger and reconciler."""

import os
import signal
import stat
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest

from cluster.protocol.hosts import HostToken
from tests.support.builders import gpu, model
from tests.support.joined import Joined, add_host
from tests.support.local_http import LocalHttp
from tests.support.standalone import Standalone
from tests.support.waiting import until

FAST = ("--step-ms", "1", "--sequence-ms", "0")


@pytest.fixture
def server(paths):
    """The cluster's own node is drained, so all that is served is served by the host."""
    models = [model("m", gib=8, args=FAST, min_replicas=0, context=8192)]
    with Standalone(paths, [gpu("own")], models=models, prices={"gpu_hour": "3.60"}) as server:
        until(lambda: server.api.post("/api/v1/nodes/node/drain").is_success)
        yield server


@pytest.fixture
def host(tmp_path):
    with Joined(tmp_path / "host") as host:
        yield host


def book(server, tenant):
    until(lambda: tenant.http.post("/api/v1/quotes", json={"model": "m", "duration": "30m"}).is_success)
    return tenant.book("m")


def test_a_host_serves_a_booking_and_outlives_a_kill_with_nothing_typed_again(server, host):
    token, tenant = add_host(server), server.tenant()
    host.env["HF_JOBS_TOKEN"] = "hf_dummy"
    host.join(f"127.0.0.1:{server.port}/v1/", "--simulate", "1", token=f' "{token}"\n')
    booking = book(server, tenant)
    assert booking["devices"] == ["simulated-home-0"]
    assert tenant.chat("m").json()["usage"]["completion_tokens"] == 3
    host.until_said("simulated-home-0 is booked for m until")
    assert "m is ready on simulated-home-0" in host.hosting("status")

    (engine,) = host.engines()
    assert not [c for process in host.processes() for c in process.net_connections() if not c.raddr]
    assert "/ray/" not in Path(f"/proc/{host.process.pid}/maps").read_text()
    assert not {"SLOTBOOK_JOIN_TOKEN", "HF_JOBS_TOKEN"} & engine.environ().keys() and token not in host.output
    assert stat.S_IMODE((host.state / "host.json").stat().st_mode) == 0o600
    with Joined(host.folder / "second") as second:
        second.state = host.state
        second.join().until_said(f"Another `slotbook join` (process {host.process.pid})")

    host.stop(signal.SIGKILL)
    until(lambda: not host.processes())
    assert "not running" in host.hosting("status", check=False)
    host.join().until_said("m is ready")
    assert until(lambda: tenant.chat("m").is_success)

    server.api.delete("/api/v1/hosts/home").raise_for_status()
    assert host.process.wait(60) == 78
    assert "Error: " in host.output and "Traceback" not in host.output
    until(lambda: not host.processes())


def test_sigterm_lets_a_running_answer_finish(server, host):
    tenant = server.tenant()
    host.join(server.url, "--simulate", "1", token=add_host(server))
    book(server, tenant)
    stream = tenant.stream("m", max_tokens=1000, stream_options={"include_usage": True})
    host.process.terminate()
    assert list(stream)[-1].usage.completion_tokens == 1000
    assert host.process.wait(60) == 0
    assert not host.engines()


def test_an_answer_finishes_on_its_old_tunnel_while_the_host_serves_on_a_new_one(server, host):
    tenant, gateway = server.tenant(), server.tls._gateway
    host.join(server.url, "--simulate", "1", token=add_host(server))
    book(server, tenant)
    # With a penalty it could not be continued.
    stream = tenant.stream("m", max_tokens=1000, presence_penalty=1, stream_options={"include_usage": True})
    (engine,) = host.engines()
    engine.suspend()
    gateway.is_stopping = lambda: True
    host.until_said("is being replaced")
    gateway.is_stopping = lambda: False
    until(lambda: host.output.count("Joined") == 2)
    engine.resume()
    assert tenant.chat("m").is_success
    assert list(stream)[-1].usage.completion_tokens == 1000


def test_what_ended_while_the_machine_slept_is_not_brought_back(server, host):
    tenant = server.tenant()
    host.join(server.url, "--simulate", "1", token=add_host(server))
    booking = book(server, tenant)
    host.process.send_signal(signal.SIGSTOP)
    tenant.cancel(booking)
    server.api.post("/api/v1/models/m/unload").raise_for_status()
    until(lambda: any(device["state"] == "unreachable" for device in server.devices()))
    assert host.engines()
    host.process.send_signal(signal.SIGCONT)
    until(lambda: not host.engines() and all(device["state"] == "ready" for device in server.devices()))
    assert "booked" not in host.hosting("status")
    tenant.booking_in("cancelled", booking)


def test_the_owner_pauses_resumes_and_leaves(server, host):
    token, tenant = add_host(server), server.tenant()
    host.join(server.url, "--simulate", "2", "--devices", "1", token=token)
    booking = book(server, tenant)
    assert booking["devices"] == ["simulated-home-1"]
    assert tenant.ask_to_book("m").status_code == 409

    assert "its devices are free" in host.hosting("pause", "--now")
    assert not host.engines()
    tenant.booking_in("failed", booking)
    assert tenant.ask_to_book("m").status_code == 503

    host.hosting("resume")
    booking = book(server, tenant)
    leaving = ThreadPoolExecutor().submit(host.hosting, "leave")
    host.until_said("The host is leaving. It serves its bookings until")
    assert tenant.chat("m").is_success
    tenant.cancel(booking)
    assert "has left" in leaving.result()
    assert host.process.wait(60) == 0
    assert not [path for path in host.state.rglob("*") if path.is_file() and token.encode() in path.read_bytes()]
    until(lambda: not server.api.get("/api/v1/hosts").json()["data"])


def test_the_token_is_asked_for_at_a_terminal_and_no_booking_is_sold_outside_the_hours(server, host):
    token, tenant, (keyboard, terminal) = add_host(server), server.tenant(), os.openpty()
    zone = ZoneInfo("Asia/Kathmandu")
    opens = (datetime.now(zone) + timedelta(hours=5)).replace(second=0, microsecond=0)
    hours = ("--hours", f"{opens:%a %H:%M}-{opens + timedelta(hours=1):%H:%M}", "--timezone", zone.key)
    at_terminal = ("sh", "-c", f'exec "$@" < {os.ttyname(terminal)}', "sh")
    host.join(server.url, "--simulate", "1", *hours, enter=at_terminal)
    shown = b""
    while b"Paste the token" not in shown:
        shown += os.read(keyboard, 100)
    os.write(keyboard, f"{token}\n".encode())
    host.until_said("Joined")
    assert token.encode() not in os.read(keyboard, 1000)

    def quote(minutes):
        start = (opens + timedelta(minutes=minutes)).isoformat()
        return tenant.http.post("/api/v1/quotes", json={"model": "m", "duration": "30m", "start": start}).is_success

    until(lambda: quote(10) and not quote(-60))
    assert not quote(40)
    assert "The host is next on offer on" in host.hosting("status")


def test_dials_that_fail_in_two_ways_by_turns_are_logged_once_each(host):
    class Flaky(LocalHttp):
        def handle(self, request):
            dials.append(request)
            request.answer(502 + len(dials) % 2)

    dials, flaky = [], Flaky()
    host.join(flaky.url, "--simulate", "1", token=str(HostToken.new("home")))
    until(lambda: len(dials) > 5)
    flaky.close()
    assert (host.output.count("HTTP 502"), host.output.count("HTTP 503")) == (1, 1)


def test_a_wrong_token_ends_it_and_is_not_remembered(server, host):
    name, secret, certificate = add_host(server).rsplit("_", 2)
    host.join(server.url, "--simulate", "1", token=f"{name}_{secret[::-1]}_{certificate}")
    assert host.process.wait(60) == 78
    assert "token" in host.output and "Traceback" not in host.output
    assert not (host.state / "host.json").exists()
