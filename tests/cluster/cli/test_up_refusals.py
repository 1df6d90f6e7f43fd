"""What `up` refuses before it starts Ray is one paragraph and a failing exit, and leaves nothing behind."""

import os
import shutil
import signal
import socket
import sys

import pytest

from cluster.cli import main, up
from cluster.deploy import preflight, state_dir
from tests.support.local_http import free_port


@pytest.fixture
def slotbook(paths, monkeypatch, capsys, tmp_path):
    def refusal(*arguments, config="models: [{name: m, engine: simulated}]"):
        (tmp_path / "c.yaml").write_text(config)
        flags = ["--config", str(tmp_path / "c.yaml"), "--state-dir", str(paths.state), "--port", str(free_port())]
        monkeypatch.setattr(sys, "argv", ["slotbook", arguments[0], *flags, *arguments[1:]])
        with pytest.raises(SystemExit) as ending:
            main.main()
        printed = capsys.readouterr()
        assert (ending.value.code, len(printed.err.splitlines())) == (1, 1), printed.err
        assert not paths.run.exists()
        return printed.out + printed.err

    monkeypatch.setenv("SLOTBOOK_CACHE_DIR", str(paths.cache))
    monkeypatch.setattr(up, "reaping_processes", lambda _: pytest.fail("it went on to start Ray"))
    monkeypatch.setattr(up, "log_to_terminal", lambda: None)
    monkeypatch.setattr(signal, "signal", lambda *arguments: None)
    return refusal


@pytest.mark.parametrize("command", ["up", "doctor"])
def test_a_port_in_use(slotbook, command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} on 127.0.0.1 is in use" in slotbook(command, "--port", str(port))


def test_a_second_up_on_a_port_where_the_first_does_not_listen_yet(slotbook):
    with preflight.claim_port("127.0.0.1", port := free_port()):
        assert f"Another Slotbook is starting on port {port}" in slotbook("up", "--port", str(port))


def test_a_second_up_on_the_same_state_directory(slotbook, paths):
    with state_dir.claim(paths):
        assert f"Another `slotbook up` (process {os.getpid()}) is using" in slotbook("up")


def test_a_misspelt_key(slotbook):
    assert "models[0].slot (line 1)" in slotbook("up", config="models: [{name: m, source: a/b, slot: 1}]")


def test_a_missing_file(slotbook):
    assert "No such file or directory at nowhere.yaml" in slotbook("up", "--config", "nowhere.yaml")


@pytest.mark.parametrize("command", ["up", "doctor"])
def test_an_unknown_model(slotbook, hub, command):
    assert "acme/typo was not found" in slotbook(command, config="models: [{name: m, source: acme/typo}]")


def test_a_providers_missing_key(slotbook):
    config = "models: [{name: m, providers: [{url: 'http://127.0.0.1:9', api_key_env: %s}]}]"
    assert "from NO_SUCH_KEY, which is not set" in slotbook("up", config=config % "NO_SUCH_KEY")
    assert "sk-secret" not in slotbook("up", config=config % "sk-secret")


def test_a_damaged_ledger(slotbook, paths):
    paths.ledger.mkdir()
    (paths.ledger / "000000000001.record").write_text("what\never\n")
    assert "Record 1 of the ledger" in slotbook("up")


@pytest.mark.parametrize("command", ["up", "doctor"])
def test_a_full_disk(slotbook, monkeypatch, command):
    usage = shutil.disk_usage("/")._replace(free=4096)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert "is full, with 4 KiB free. Free some space" in slotbook(command)


def test_a_tilde_before_no_user(slotbook):
    assert "'~nobody-here/x' is not a source" in slotbook("up", config="models: [{name: m, source: ~nobody-here/x}]")
