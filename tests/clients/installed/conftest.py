"""The clients in this folder are slow to install, so only `make test-clients` installs them and runs these tests."""

import os
import subprocess
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from tests.clients.installed.scripted import CONTEXT, PRICES, Scripted
from tests.support.isolated import IsolatedShell
from tests.support.strict_provider import StrictProvider
from tests.support.without_ray import WithoutRay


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


@pytest.fixture(scope="session")
def gateway(clients, tmp_path_factory):
    with WithoutRay(tmp_path_factory.mktemp("gateway"), {}) as server:
        yield server


@pytest.fixture
def serve(gateway, shell):
    """Returns a function that serves a scripted model, and gives a new tenant a terminal in a repository."""
    with ExitStack() as stack:

        def serve_model(model, name="coder", context=CONTEXT, **keys):
            provider = stack.enter_context(closing(StrictProvider(model, context)))
            keys |= {"name": name, "context": context, "providers": [{"url": provider.url}], "prices": PRICES}
            gateway.api.post("/api/v1/models", json=keys).raise_for_status()
            stack.callback(gateway.api.delete, f"/api/v1/models/{name}")
            tenant = gateway.tenant(credit="100")
            terminal = shell(gateway, tenant.key)
            subprocess.run(["git", "init", "--quiet", terminal.work], check=True)
            return Scripted(provider, tenant, terminal)

        yield serve_model
