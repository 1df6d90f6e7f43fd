"""`slotbook doctor --gpu-trial` on a simulated GPU, with Ray and an engine process."""

import json
import socket
import subprocess
import sys

import pytest

from cluster.common import processes

SECRET = "a-secret-of-the-operator"
MODEL = {"name": "confidential", "engine": "simulated", "context": 2048, "slots": 4, "engine_env": {"A": SECRET}}
BRIEFLY = """
from cluster.cli.main import main
from cluster.cli.trial import command, engine_checks
engine_checks.FLOOD_S, engine_checks.DECODE_S, command.CHECKS_WITHIN_S = 3, 0.2, {}
main()
"""
DEVICE_CHECKS = ["GPU 0", "ownership", "quarantine", "release"]


@pytest.fixture
def trial(tmp_path, monkeypatch):
    def run(within_s=500, **keys):
        (tmp_path / "c.yaml").write_text(json.dumps({"models": [MODEL | keys]}))
        arguments = ["doctor", "--gpu-trial", "--config=c.yaml", "--simulate=1", "--json"]
        done = subprocess.run(
            [sys.executable, "-c", BRIEFLY.format(within_s), *arguments], cwd=tmp_path, stdout=subprocess.PIPE
        )
        text = (tmp_path / "slotbook-gpu-trial.json").read_text()
        assert json.loads(done.stdout) == json.loads(text)
        assert not [word for word in (SECRET, "confidential", socket.gethostname(), "/tmp", "sk-") if word in text]
        assert not processes.marked("TRIAL_MARK", tmp_path.name)
        checks = {check["check"]: check for check in json.loads(text)["checks"]}
        assert done.returncode == any(check["verdict"] == "failed" for check in checks.values())
        return checks

    for name, value in processes.mark("TRIAL_MARK", tmp_path.name).items():
        monkeypatch.setenv(name, value)
    return run


def test_it_runs_every_check_and_leaves_a_report_and_nothing_else(trial):
    checks = trial()
    timed = ["step model", "seat under a flood"]  # A busy machine may make these miss.
    assert list(checks) == [*DEVICE_CHECKS, "engine's memory", "profile", *timed, "engine's release"]
    assert {check["verdict"] for name, check in checks.items() if name not in ["GPU 0", *timed]} == {"ok"}
    profiled = checks["profile"]["profile"]["decode_tokens_per_s"]
    short, long = checks["step model"]["steps"]
    assert (str(short["sequences"]) in profiled, long["context_tokens"] > 1000) == (False, True)
    assert checks["seat under a flood"]["requests"] > 0


def test_a_failure_is_reported_without_the_settings_that_its_message_quotes(trial):
    checks = trial(engine_args=[f"--no-such-flag={SECRET}"])
    assert list(checks) == [*DEVICE_CHECKS, "the engine"]
    assert "unrecognized arguments: --no-such-flag=<private>" in checks["the engine"]["detail"]


def test_when_its_time_is_up_it_stops_and_says_so(trial):
    assert trial(within_s=0)["time"]["verdict"] == "failed"
