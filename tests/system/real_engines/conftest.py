"""One cluster on the CPU for every test in this folder. `make test-vllm` adds real vLLM to it."""

import os
import shutil

import pytest

from cluster.common.paths import Paths
from cluster.config.cluster import CacheConfig
from cluster.config.models import ModelConfig
from cluster.models.store import ModelStore
from cluster.protocol.models import ignore_progress
from tests.support.server import Server
from tests.support.smol import SMOL

WITH_VLLM = bool(os.environ.get("SLOTBOOK_TEST_VLLM"))
needs_vllm = pytest.mark.skipif(not WITH_VLLM, reason="`make test-vllm` runs it")

_SHAPE = {"context": 1024, "slots": 3, "prices": {"input_mtok": "1", "output_mtok": "2"}}
_ON_CPU = {"engine": "vllm", "engine_args": "--dtype float32 --enforce-eager"}
_EMBED = {"task": "embed", "min_replicas": 0, "prices": {"input_mtok": "1"}}
_MODELS = [
    {"name": "simulated", "engine": "simulated", **_SHAPE},
    {"name": "llamacpp", "source": SMOL, "engine_args": "--log-verbosity 4", **_SHAPE},
    {"name": "embed-simulated", "engine": "simulated", "context": 512, **_EMBED},
    {"name": "embed-onnx", "source": "Xenova/all-MiniLM-L6-v2", "idle_timeout": "3s", "stall_timeout": "5s", **_EMBED},
]
_VLLM_MODELS = [
    {"name": "vllm", "source": SMOL, **_ON_CPU, **_SHAPE},
    {"name": "embed-vllm", "source": "sentence-transformers/all-MiniLM-L6-v2", "context": 256, **_ON_CPU, **_EMBED},
]


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    models = _MODELS + (_VLLM_MODELS if WITH_VLLM else [])
    config = {"gateway": {"load_timeout": "10m"}, "models": models}
    with Server(tmp_path_factory.mktemp("cluster"), config, env={"CUDA_VISIBLE_DEVICES": ""}) as server:
        yield server.start()
        assert (server.stop(), server.processes()) == (0, set())


@pytest.fixture
def tenant(server):
    return server.tenant()


@pytest.fixture
def own_gguf(tmp_path):
    """A copy of the small model, which a test may damage."""
    store = ModelStore(Paths.find().models, CacheConfig())
    converted = store.fetch(ModelConfig(name="m", source=SMOL), ignore_progress, as_gguf=True)
    return shutil.copy(converted.path, tmp_path / "own.gguf")
