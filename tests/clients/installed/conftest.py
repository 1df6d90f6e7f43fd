"""The clients in this folder are slow to install, so only `make test-clients` installs them and runs these tests."""

import os
from pathlib import Path

import pytest

from tests.support.isolated import IsolatedShell


@pytest.fixture(scope="session", autouse=True)
def clients():
    """The folder with this folder's requirements.txt and package.json installed."""
    return Path(os.environ.get("SLOTBOOK_TEST_CLIENTS") or pytest.skip("`make test-clients` runs it"))


@pytest.fixture
def shell(clients, tmp_path_factory):
    """Returns a function that opens a terminal in which the clients are installed, for a server and a key."""

    def open_shell(server, key):
        folder = tmp_path_factory.mktemp("shell")
        (folder / "node_modules").symlink_to(clients / "node_modules")  # Node looks in the folders above its own.
        return IsolatedShell(folder, server, key, path=[clients / "bin", clients / "node_modules/.bin"])

    return open_shell
