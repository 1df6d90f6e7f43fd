"""Under a real `slotbook up`, a workspace runs a Ray cluster of its own, outlives its owner, and ends with `up`."""

import os
import subprocess
import sys
from pathlib import Path

import httpx
import psutil

from cluster.common.processes import is_alive
from tests.support.server import Server
from tests.support.waiting import PATIENCE_S, until
from tests.support.workspaces import RECIPES, Workspace, as_this_user, python

_ON_LOOPBACK = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def test_a_tenant_runs_a_ray_job_and_its_workspace_ends_with_up(tmp_path):
    (home := tmp_path / "home").mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    programs, removed = str(Path(sys.executable).parent), tmp_path / "removed"
    ray = as_this_user(RECIPES["ray"], home, PATH=f"{programs}:{os.defpath}", **_ON_LOOPBACK)
    ray["stop_command"] = ["rm", "-r", "/tmp/{id}"]
    idle = python("idle", "import os, time; print(os.getpid()); time.sleep(600)", stop_command=["touch", str(removed)])
    config = {"workspaces": [ray, idle], "bare": {"grace": "10s"}}
    with Server(tmp_path, config, "--simulate", "1") as server:
        workspace = Workspace(tenant := server.start().tenant(), "ray")
        view = workspace.until("running")
        assert httpx.get(f"{view['url']}/api/jobs/", trust_env=False).status_code == 401
        settings = ray["env"] | {"RAY_AUTH_TOKEN": view["secret"]}
        submit = ["ray", "job", "submit", "--address", view["url"], "--", "sh", "-c", "echo $((6 * 7)) answers"]
        done = subprocess.run(submit, env=settings, capture_output=True, text=True, timeout=PATIENCE_S)
        assert "42 answers" in done.stdout, done.stdout + done.stderr

        tenant.http.put(workspace.path, json={"name": "idle"}).raise_for_status()
        assert until(lambda: (now := workspace.view())["state"] == "running" and now)["url"] is None
        process = psutil.Process(int(until(lambda: (last := workspace.log().split()[-1]).isdigit() and last)))
        (owner := process.parent().parent()).kill()
        until(lambda: not is_alive(owner) and tenant.http.get(f"{workspace.path}/log").is_success)
        assert (is_alive(process), workspace.view()["state"], removed.exists()) == (True, "running", False)

        server.process.kill()
        until(removed.exists)
        assert not is_alive(process)
