import pytest
from huggingface_hub import constants

from cluster.models import download
from tests.support.fake_hub import FakeHub
from tests.support.world import World


@pytest.fixture
def hub(monkeypatch):
    hub = FakeHub()
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(download, "_PAUSES_S", (0, 0, 0))
    monkeypatch.setenv("HF_TOKEN", "hf_testtoken")
    yield hub
    hub.close()


@pytest.fixture
def world(paths):
    return lambda *arguments, **keywords: World(paths, *arguments, **keywords).open()
