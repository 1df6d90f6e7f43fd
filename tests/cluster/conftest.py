"""Fixtures that share one real S3 server among this folder's tests, and run the commands in this process."""

import sys

import pytest

from cluster.cli import main
from cluster.config.schema import LedgerConfig
from tests.support.seaweed import BUCKET, CREDENTIALS, seaweed


@pytest.fixture(scope="session")
def endpoint(tmp_path_factory):
    with seaweed(tmp_path_factory.mktemp("weed")) as endpoint:
        yield endpoint


@pytest.fixture
def config(endpoint, monkeypatch, tmp_path):
    for name, value in CREDENTIALS.items():
        monkeypatch.setenv(name, value)
    return LedgerConfig(url=f"s3://{BUCKET}/{tmp_path.name}", endpoint=endpoint)


@pytest.fixture
def slotbook(monkeypatch, capsys):
    """Runs a command, checks whether it succeeded, and returns all that it printed."""

    def run(*arguments, ok=True):
        monkeypatch.setattr(sys, "argv", ["slotbook", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main.main()
        said = "".join(capsys.readouterr())
        assert (not ended.value.code) == ok, said
        return said

    return run
