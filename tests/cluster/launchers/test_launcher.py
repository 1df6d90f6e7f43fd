"""Runs both launchers' commands for real: the operator's own, and those for the stand-in of the Jobs API."""

import asyncio
import json
import os
import subprocess
from contextlib import closing
from datetime import timedelta
from importlib.metadata import version

import psutil
import pytest
from pydantic import ValidationError

from cluster.common.errors import SlotbookError
from cluster.common.processes import is_alive
from cluster.config.changes import as_written, without_secrets
from cluster.config.rent import RentConfig
from cluster.config.schema import Config
from cluster.config.secrets import require_secrets
from cluster.launchers import launcher
from cluster.launchers.launcher import Launcher, NothingStarted
from tests.support.fake_jobs import TOKEN, FakeJobs
from tests.support.local_http import free_port
from tests.support.waiting import eventually

URL = "http://127.0.0.1:8000"
FLAVOR = {"name": "l4x1", "gpu_type": "L4", "gpu_memory": "24GB", "hour_price": "0.80"}
CAPS = {"max_machines": 2, "max_spend": 100, "flavors": [FLAVOR]}
JOBS = {"image": "slotbook:latest", "endpoint": "http://127.0.0.1:1"}
HOUR = timedelta(hours=1)


def own(script, *arguments):
    command = ["sh", "-c", script, *map(str, arguments)]
    return Launcher(RentConfig(**CAPS, commands=dict.fromkeys(("start", "stop", "list"), command)), URL)


def of_jobs(endpoint, **keys):
    return Launcher(RentConfig(**CAPS, huggingface=JOBS | {"endpoint": endpoint} | keys), URL)


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.setenv("HF_JOBS_TOKEN", f" {TOKEN}\n")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    with closing(FakeJobs()) as jobs:
        yield jobs


async def test_a_command_is_told_everything_in_its_environment_as_text(tmp_path):
    script = 'printf "%s\\n" "$SLOTBOOK_HOST" $SLOTBOOK_FLAVOR $SLOTBOOK_TIMEOUT_S $SLOTBOOK_JOIN_URL '
    await own(script + '$SLOTBOOK_JOIN_TOKEN $# > "$0"', tmp_path / "told").start("$(echo a); b", "l4x1", HOUR, "s3")
    assert (tmp_path / "told").read_text().splitlines() == ["$(echo a); b", "l4x1", "3600", URL, "s3", "0"]


async def test_a_list_may_come_from_any_system():
    assert await own(r"printf '\357\273\277a\r\n\n b\tc'").running() == {"a", "b", "c"}
    assert await own("""echo '["rent-1-2","/rent-3-4"] rent-5-6.service'""").running() >= {
        "rent-1-2",
        "rent-3-4",
        "rent-5-6",
    }


@pytest.mark.parametrize(("status", "kind"), [(1, SlotbookError), (75, NothingStarted)])
async def test_a_failure_gives_the_last_line_without_the_token(status, kind):
    with pytest.raises(SlotbookError, match=rf"status {status}: 'no \[token\]'") as raised:
        await own(f"echo a >&2; echo no $SLOTBOOK_JOIN_TOKEN >&2; exit {status}").start("a", "l4x1", HOUR, "s3")
    assert type(raised.value) is kind


async def test_a_command_that_is_missing_has_started_nothing(tmp_path):
    commands = {verb: [str(tmp_path / "missing")] for verb in ("start", "stop", "list")}
    with pytest.raises(NothingStarted, match="missing"):
        await Launcher(RentConfig(**CAPS, commands=commands), URL).start("a", "l4x1", HOUR, "s3")


async def test_time_and_output_are_bounded(monkeypatch):
    with pytest.raises(SlotbookError, match="more than 1 MiB"):
        await own("head -c 2000000 /dev/zero; sleep 600").running()
    monkeypatch.setattr(launcher, "WITHIN_S", 0)
    with pytest.raises(SlotbookError, match="took more than"):
        await own("sleep 600").stop("a")


async def test_a_cancelled_command_takes_its_children_along(tmp_path):
    task = asyncio.create_task(own('sleep 600 & echo $! > "$0"; wait', pid := tmp_path / "pid").running())
    child = psutil.Process(int(await eventually(lambda: pid.exists() and pid.read_text())))
    task.cancel()
    await eventually(lambda: task.cancelled() and not is_alive(child))


async def test_a_job_has_its_labels_and_timeouts_and_only_its_own_name_stops_it(hub):
    for labels in ({"slotbook": "rented", "slotbook-host": "b"}, {"slotbook": "rented"}, {"slotbook-host": "a"}):
        hub.add({"labels": labels}, "lab")
    jobs = of_jobs(hub.url, namespace="lab", package="https://me:pw@example.org/slotbook-{version}.whl")
    await jobs.start("a", "l4x1", HOUR, "s3")
    job = dict(hub.jobs["job3"])
    package = f"https://me:pw@example.org/slotbook-{version('slotbook')}.whl"
    assert job.pop("secrets") == {"SLOTBOOK_JOIN_TOKEN": "s3", "SLOTBOOK_PACKAGE": package}
    assert not any(secret in json.dumps(job) for secret in ("s3", "pw", TOKEN))
    terms = [job[key] for key in ("flavor", "timeoutSeconds", "schedulingTimeoutSeconds", "attempts")]
    assert (terms, job["command"][-1]) == (["l4x1", 3600, 900, 1], URL)
    assert await jobs.running() == {"a", "b"}
    await jobs.stop("a")
    assert [job["id"] for job in hub.running()] == ["job0", "job1", "job2"]


async def test_a_job_installs_with_a_pip_that_its_system_manages_and_that_is_not_root(hub, tmp_path):
    """Such a pip refuses without that variable, and puts the program in a folder that is not on the path."""
    await of_jobs(hub.url, package="https://me:pw@example.org/slotbook.whl").start("a", "l4x1", HOUR, "s3")
    programs = {
        tmp_path / "python3": '[ "$PIP_BREAK_SYSTEM_PACKAGES" ] && echo "$@"',
        tmp_path / ".local/bin/slotbook": 'echo "$@" $SLOTBOOK_JOIN_TOKEN $SLOTBOOK_PACKAGE',
    }
    for file, script in programs.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"#!/bin/sh\n{script}")
        file.chmod(0o700)
    job, image = hub.jobs["job0"], {"HOME": str(tmp_path), "PATH": f"{tmp_path}:{os.defpath}"}
    printed = await asyncio.to_thread(subprocess.check_output, job["command"], env=image | job["secrets"], text=True)
    assert printed.splitlines() == ["-m pip install --quiet https://me:pw@example.org/slotbook.whl", f"join {URL} s3"]


async def test_a_trusted_job_gets_the_secrets_and_permissions_that_are_written(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_reads")
    jobs = JOBS | {"endpoint": hub.url, "secrets": "HF_TOKEN"}
    rent = RentConfig(**CAPS, trusted=True, allow="hub-token --enforce-eager", huggingface=jobs)
    await Launcher(rent, URL).start("a", "l4x1", HOUR, "s3")
    assert hub.jobs["job0"]["secrets"] == {"HF_TOKEN": "hf_reads", "SLOTBOOK_JOIN_TOKEN": "s3"}
    assert hub.jobs["job0"]["command"][-2:] == ["--allow=hub-token", "--allow=--enforce-eager"]


@pytest.mark.parametrize(
    ("fault", "kind", "jobs"), [(402, NothingStarted, 0), (502, SlotbookError, 0), ("lost", SlotbookError, 1)]
)
async def test_only_a_refusal_is_sure_to_have_started_nothing_and_no_start_is_sent_twice(hub, fault, kind, jobs):
    hub.faults = [fault]
    with pytest.raises(SlotbookError, match="The hub") as raised:
        await of_jobs(hub.url).start("a", "l4x1", HOUR, "s3")
    assert (type(raised.value), len(hub.jobs)) == (kind, jobs)


async def test_a_hub_that_is_not_reached_has_started_nothing(hub):
    with pytest.raises(NothingStarted, match="did not answer"):
        await of_jobs(f"http://127.0.0.1:{free_port()}").start("a", "l4x1", HOUR, "s3")


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"max_machines": None}, "max_machines"),
        ({"max_spend": None}, "max_spend"),
        ({"huggingface": None}, "one launcher"),
        ({"flavors": [FLAVOR | {"hour_price": 0}]}, "hour_price"),
        ({"flavors": [FLAVOR | {"gpu_memory": 24}]}, "gpu_memory"),
        ({"flavors": []}, "at least one"),
        ({"flavors": [FLAVOR, FLAVOR]}, "one name"),
        ({"huggingface": JOBS | {"secrets": "HF_TOKEN"}}, "trusted"),
        ({"timeout": "10m"}, "longer than join_within"),
        ({"huggingface": JOBS | {"package": "slotbook"}}, "stranger"),
        ({"huggingface": None, "commands": {"start": "a b", "stop": ["a"], "list": ["a"]}}, "list of arguments"),
    ],
)
def test_a_configuration_that_could_not_work_is_refused(changes, problem):
    with pytest.raises(ValidationError, match=problem) as raised:
        Config(gateway={"public_url": URL}, rent=CAPS | {"huggingface": JOBS} | changes)
    assert raised.value.error_count() == 1


@pytest.mark.parametrize("gateway", [{}, {"public_url": "http://slotbook.example.org"}])
def test_renting_needs_a_url_that_join_accepts(gateway):
    with pytest.raises(ValidationError, match="public_url"):
        Config(gateway=gateway, rent=CAPS | {"huggingface": JOBS})


def test_the_token_is_required_at_the_start_and_the_package_is_never_shown(monkeypatch):
    monkeypatch.delenv("HF_JOBS_TOKEN", raising=False)
    config = Config(gateway={"public_url": URL}, rent=CAPS | {"huggingface": JOBS | {"package": "https://a:pw@b/c"}})
    with pytest.raises(SlotbookError, match="token_env"):
        require_secrets(config, (), ())
    assert "pw" not in str(without_secrets(as_written(config)))


def test_no_job_is_given_the_token_that_runs_jobs_under_any_name(monkeypatch):
    monkeypatch.setenv("HF_JOBS_TOKEN", TOKEN)
    monkeypatch.setenv("HF_TOKEN", f"{TOKEN}\n")
    rent = CAPS | {"trusted": True, "huggingface": JOBS | {"secrets": "HF_TOKEN"}}
    with pytest.raises(SlotbookError, match="can only read"):
        require_secrets(Config(gateway={"public_url": URL}, rent=rent), (), ())


def test_a_command_that_could_not_run_is_refused_before_anything_is_rented(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "machine.sh").touch(0o700)
    commands = {"start": ["~/machine.sh", "start"], "list": ["true"], "stop": ["~/machine.sh stop"]}
    with pytest.raises(SlotbookError, match=r"rent\.commands\.stop begins with"):
        require_secrets(Config(gateway={"public_url": URL}, rent=CAPS | {"commands": commands}), (), ())
