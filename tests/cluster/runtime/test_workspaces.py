"""Tenants run real processes as the workspaces of bare bookings, on two nodes with simulated GPUs."""

import json
import os
import pwd
import subprocess
import sys
from datetime import timedelta

import httpx
import psutil
import pytest

from cluster.common.paths import Paths
from cluster.common.processes import is_alive
from cluster.common.units import MIB
from cluster.devices.simulated import memory_folder
from tests.console.fleet import Fleet
from tests.support.builders import gpu
from tests.support.server import SLOTBOOK, Tenant, run_cli
from tests.support.waiting import until
from tests.support.workspaces import RECIPES, Workspace, as_this_user, python

DEVICES = [gpu("a", "one"), gpu("b", "one"), gpu("c", "two")]

SERVER = """
import http.server, os, signal, subprocess, sys
signal.signal(signal.SIGTERM, lambda *_: print("SIGTERM"))
for folder in filter(None, sys.argv[2:]):
    os.makedirs(folder, exist_ok=True)
    open(os.path.join(folder, str(os.getpid())), "w").write(str(8 << 30))
daemon = subprocess.check_output(["env", "-i", "sh", "-c", "setsid sleep 600 >/dev/null 2>&1 & echo $!"])
print(f"pids {os.getpid()} {int(daemon)}")
http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), http.server.BaseHTTPRequestHandler).serve_forever()
"""
"""It ignores SIGTERM, may take a GPU's memory, and leaves a daemon that has neither a mark nor a parent."""
REPORT = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)])); sys.exit(3)"
FLOOD = "for number in range(9000): print(number, 'x' * 1000)"
DOCKER = f"""#!{sys.executable}
import json, os, socket, sys, time
print(json.dumps(sys.argv[1:]), os.environ["JUPYTER_TOKEN"])
if sys.argv[1] == "run":
    host, port, _ = next(a for a in sys.argv if a.startswith("--publish=")).partition("=")[2].split(":")
    listener = socket.create_server((host, int(port)))
    time.sleep(600)
"""


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workspaces")
    (folder / "docker").write_text(DOCKER)
    (folder / "docker").chmod(0o755)
    text = {"text": {"pattern": ".*", "default": ""}}
    places = ["{rank}", "{nodes}", "{gpus}", "{devices}", "{head_host}:{head_port}", "{port}", "{text}"]
    workspaces = [
        python("server", SERVER, "{port}", "{text}", url="http://{host}:{port}/?token={secret}", parameters=text),
        python("report", REPORT, *places, env={"TOKEN": "{secret}"}, parameters=text),
        python("flood", FLOOD),
        python("private", "", tenants=["somebody-else"]),
        {"name": "missing", "isolation": "command", "command": ["no-such-program"]},
        {"name": "no-account", "user": "no-{tenant}", "command": ["id"]},
        {"name": "own-account", "user": pwd.getpwuid(os.getuid()).pw_name, "tenants": "guest", "command": ["id"]},
        {"name": "nobody", "user": "nobody", "tenants": "guest", "env": {"HOME": "/"}}
        | {"command": ["sh", "-c", f"id -un; id -G; ls {folder}/ledger; cat /proc/$PPID/environ"]},
        as_this_user(RECIPES["container"], folder, PATH=str(folder)),
    ]
    config = {"workspaces": workspaces, "bare": {"grace": "1s"}, "capacity": {"gpus_at_once": 3}}
    with Fleet(Paths(folder, folder / "cache"), DEVICES, **config) as server:
        server.api.post("/api/v1/tenants", json={"name": "guest"}).raise_for_status()
        yield server


@pytest.fixture
def server(shared):
    yield shared
    for booking in shared.api.get("/api/v1/bookings", params={"live": True}).json()["data"]:
        shared.api.delete(f"/api/v1/bookings/{booking['id']}").raise_for_status()
    until(lambda: not any(status.allocation or status.workspace for status in shared.reconciler.actual.devices))
    shared.clock_offset += timedelta(seconds=20)  # The calendar keeps the devices for their clean-up.


@pytest.fixture
def tenant(server):
    return server.tenant()


@pytest.fixture
def guest(server):
    return Tenant(server, "guest", server.api.post("/api/v1/tenants/guest/keys", json={}).json()["key"])


def processes_of(workspace):
    """Returns the server and its daemon, of the latest start."""
    workspace.until("running")
    return [psutil.Process(int(pid)) for pid in workspace.until_printed("pids").rpartition("pids")[2].split()[:2]]


def test_a_cancelled_workspace_is_asked_to_stop_and_is_then_killed_with_its_daemon(server, tenant):
    memory = memory_folder(server.paths_of("one").run, "b")
    workspace = Workspace(tenant, "server", {"text": str(memory)}, gpus=2)
    ours, view = processes_of(workspace), workspace.view()
    assert view["url"].endswith(f":{view['nodes'][0]['port']}/?token={view['secret']}")
    assert httpx.get(view["url"], trust_env=False).status_code == 501
    with subprocess.Popen(["sleep", "600"]) as stranger:
        workspace.cancel()
        assert workspace.until("stopped")["url"] is None
        assert (list(filter(is_alive, ours)), stranger.poll()) == ([], None)
        stranger.kill()
    assert workspace.log().endswith("SIGTERM\n")
    until(lambda: not server.reconciler.actual.allocations)
    assert {device["state"] for device in server.devices()} == {"ready"}


def test_each_node_learns_its_place_and_none_of_slotbooks_environment(tenant, monkeypatch):
    monkeypatch.setenv("A_PROVIDERS_KEY", "private")
    text = "$(id); {secret} 'a b'"
    workspace = Workspace(tenant, "report", {"text": text}, gpus=3)
    assert [node["exit_code"] for node in workspace.until("exited")["nodes"]] == [3, 3]
    (first, environment), (second, seconds) = (json.loads(workspace.log(rank=rank)) for rank in (0, 1))
    assert (first[:4], second[:4]) == (["0", "2", "2", "a,b"], ["1", "2", "1", "c"])
    assert (first[4], environment["TOKEN"], first[6]) == (second[4], seconds["TOKEN"], text)
    assert len({first[4].partition(":")[2], first[5], second[5]}) == 3
    assert {name for name in environment if not name.endswith("_MARK")} == {
        *("PATH", "LANG", "PYTHONUNBUFFERED", "HOME", "SHELL", "USER", "SPT_NOENV", "TOKEN"),
        *("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"),
    }

    tenant.http.post(f"{workspace.path}/restart").raise_for_status()
    until(lambda: workspace.log(rank=1).count("\n") == 2)
    tokens = [json.loads(line)[1]["TOKEN"] for rank in (0, 1) for line in workspace.log(rank=rank).splitlines()]
    assert tokens[0] == tokens[2] != tokens[1] == tokens[3]


def test_it_outlives_its_owner_and_follows_its_booking_with_no_driver(server, tenant):
    workspace = Workspace(tenant, "server", duration="40s")
    ours, before = processes_of(workspace), workspace.view()
    (device,) = (device for device in DEVICES if device.id == before["nodes"][0]["devices"][0])
    server.restart_owner(device)
    with server.without_driver():
        tenant.http.post(f"/api/v1/bookings/{workspace.id}/extend", json={"duration": "1h"}).raise_for_status()
        supervisor = server._clients.owners[device]._workspace
        until(lambda: supervisor._record.end - supervisor.status.since > timedelta(hours=1))
        assert (supervisor.status.url, list(filter(is_alive, ours))) == (before["url"], ours)
        workspace.cancel()
        until(lambda: not any(map(is_alive, ours)))


def test_setting_the_nodes_clock_does_not_end_it(server, tenant, monkeypatch):
    ours = processes_of(workspace := Workspace(tenant, "server"))
    (device,) = (device for device in DEVICES if device.id == workspace.view()["nodes"][0]["devices"][0])
    create_time = psutil.Process.create_time  # Linux counts it from the boot time, which moves with the clock.
    monkeypatch.setattr(psutil.Process, "create_time", lambda process: create_time(process) + 1)
    server.restart_owner(device)
    (log,) = server.paths.state.rglob(f"{workspace.id}.log")
    for _ in range(2):  # The owner touches the log before each look at the processes.
        os.utime(log, (0, 0))
        until(lambda: log.stat().st_mtime or not is_alive(ours[0]))
    assert list(filter(is_alive, ours)) == ours


def test_it_stops_when_the_time_is_up(server, tenant):
    ours = processes_of(workspace := Workspace(tenant, "server", duration="30s"))
    server.clock_offset += timedelta(seconds=30)
    workspace.until("stopped")
    assert (list(filter(is_alive, ours)), "SIGTERM" in workspace.log()) == ([], True)
    assert tenant.http.post(f"{workspace.path}/restart").json()["error"]["code"] == "booking_ended"


def test_it_makes_way_for_maintenance_and_starts_again_afterwards(server, tenant):
    ours = processes_of(workspace := Workspace(tenant, "server", gpus=3))
    window = server.api.post("/api/v1/maintenance", json={"devices": ["c"], "duration": "5m"}).raise_for_status().json()
    workspace.until("waiting")
    assert not any(map(is_alive, ours))
    server.api.delete(f"/api/v1/maintenance/{window['id']}").raise_for_status()
    workspace.until("running")


def test_only_those_who_may_change_the_booking_can_enter_it(server, tenant):
    workspace = Workspace(tenant, "server")
    secret, members = workspace.until("running")["secret"], f"/api/v1/tenants/{tenant.name}"
    tenant.http.post(f"{members}/members", json={"member": "ann"}).raise_for_status()
    keys = {
        "other tenant": server.tenant().key,
        "member": tenant.http.post(f"{members}/keys", json={"member": "ann"}).json()["key"],
        "child": tenant.http.post(f"{members}/keys", json={}).json()["key"],
        "reader": server.api.post("/api/v1/keys", json={"role": "reader"}).json()["key"],
    }
    calls = [("GET", ""), ("GET", "/log"), ("POST", "/restart"), ("DELETE", ""), ("PUT", "")]
    for who, key in keys.items():
        answers = [server.http(key).request(how, workspace.path + to, json={"name": "flood"}) for how, to in calls]
        expected = [200, 403, 403, 403, 403] if who in ("child", "reader") else [404] * 5
        assert [answer.status_code for answer in answers] == expected, who
        assert not any(secret in answer.text for answer in answers)
    assert server.api.get(workspace.path).json()["secret"] == secret

    assert "private" not in tenant.http.get("/api/v1/workspaces").text
    assert tenant.http.put(workspace.path, json={"name": "private"}).json()["error"]["code"] == "workspace_not_found"
    with pytest.raises(httpx.HTTPStatusError, match="400"):
        Workspace(tenant, "flood", {"unknown": "1"})
    assert len(tenant.http.get("/api/v1/bookings").json()["data"]) == 1


def test_a_log_is_bounded_and_keeps_its_end(server, tenant):
    (workspace := Workspace(tenant, "flood")).until("exited")
    log = workspace.log(bytes=MIB)
    assert (len(log), log.splitlines()[-1][:5]) == (MIB, "8999 ")
    assert sum(file.stat().st_size for file in server.paths.state.rglob(f"{workspace.id}.*")) < 4.2 * MIB


def test_a_workspace_that_cannot_start_says_why(guest):
    workspace = Workspace(guest, "missing")
    assert workspace.until("exited")["nodes"][0]["exit_code"] == 127
    assert "could not run no-such-program" in workspace.log()
    for name, cause in {"no-account": "no account no-guest", "own-account": "could read Slotbook's secrets"}.items():
        guest.http.put(workspace.path, json={"name": name}).raise_for_status()
        assert cause in workspace.until("failed")["error"]


@pytest.mark.skipif(os.getuid() != 0, reason="Only root can run a command as another user")
def test_another_account_has_none_of_slotbooks_rights(guest):
    (workspace := Workspace(guest, "nobody")).until("exited")
    name, groups, *refusals = workspace.log().splitlines()
    assert (name, groups) == ("nobody", str(pwd.getpwnam("nobody").pw_gid))
    assert ["Permission denied" in line for line in refusals] == [True, True]


def test_the_commands_run_the_recipe_for_a_container_against_a_stand_in_for_docker(server, tenant, tmp_path):
    def cli(*arguments):
        return run_cli(SLOTBOOK, arguments, server.env(tenant.key), tmp_path, True)

    assert "image=lab-pytorch|lab-jax (default lab-pytorch)" in cli("workspace", "list")
    booked = cli("book", "--gpus", "2", "--duration", "1h", "--workspace", "container", "--param", "image=lab-jax")
    (booking,) = (one["id"] for one in tenant.http.get("/api/v1/bookings").json()["data"])
    secret = cli("workspace", "show", booking, "--json")["secret"]
    assert f"/lab?token={secret}" in booked
    assert secret not in cli("workspace", "restart", booking)
    run, remove, again = (line.rpartition(" ") for line in cli("workspace", "log", booking).splitlines())
    arguments = json.loads(run[0])
    assert (arguments[-1], '--gpus="device=a,b"' in arguments, run[2]) == ("lab-jax", True, secret)
    assert f"--name={json.loads(remove[0])[-1]}" in set(arguments) - set(json.loads(again[0]))
    assert "is stopping" in cli("workspace", "stop", booking)
