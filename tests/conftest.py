"""Fixtures that tests in any folder may use, and the support for `async def` tests."""

import asyncio
import inspect
import shutil

import pytest
from huggingface_hub import constants

from cluster.common.paths import Paths
from cluster.models import download
from tests.support.fake_hub import FakeHub
from tests.support.world import World

pytest_plugins = ["tests.support.scheduling"]


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Runs an `async def` test on a loop of its own."""
    if not inspect.iscoroutinefunction(pyfuncitem.obj):
        return None
    names = inspect.signature(pyfuncitem.obj).parameters
    asyncio.run(pyfuncitem.obj(**{name: pyfuncitem.funcargs[name] for name in names}))
    return True


@pytest.fixture
def hub(monkeypatch):
    """Stands a fake in for the Hugging Face hub, in this process."""
    hub = FakeHub()
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(download, "_PAUSES_S", (0, 0, 0))
    monkeypatch.setenv("HF_TOKEN", "hf_testtoken")
    yield hub
    hub.close()


@pytest.fixture
def world(paths):
    """Returns a function that opens a ledger on a fake clock."""
    return lambda *arguments, **keywords: World(paths, *arguments, **keywords).open()


@pytest.fixture
def paths(tmp_path):
    """Gives the test a state directory and a cache of its own."""
    paths = Paths(tmp_path / "state", tmp_path / "cache")
    paths.state.mkdir()
    yield paths
    shutil.rmtree(paths.run, ignore_errors=True)
