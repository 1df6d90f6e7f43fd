"""The tests in this folder share one server with real engines on the CPU. `make test-vllm` adds real vLLM to it.

It runs without Ray, which stands between no engine and its gateway. The quick start's test has real engines on Ray.
"""

import json
import os
import shutil

import pytest

from cluster.common.paths import Paths
from cluster.config.models import ModelConfig
from cluster.config.schema import CacheConfig
from cluster.models.store import ModelStore
from cluster.protocol.models import ignore_progress
from tests.support import minilm
from tests.support.clients import CHAT_MODEL, EMBED, EMBEDDING_MODEL, RERANK, SHAPE
from tests.support.locations import FIXTURES
from tests.support.smol import SMOL
from tests.support.waiting import DOWNLOAD_PATIENCE_S, until
from tests.support.without_ray import WithoutRay

WITH_VLLM = bool(os.environ.get("SLOTBOOK_TEST_VLLM"))
needs_vllm = pytest.mark.skipif(not WITH_VLLM, reason="`make test-vllm` runs it")
EXPECTED = json.loads((FIXTURES / "embeddings/expected.json").read_text())
"""The vectors and scores that sentence-transformers gives."""

_ON_CPU = {"engine": "vllm", "engine_args": "--dtype float32 --enforce-eager"}
_EMBEDDER_SETTINGS = {"idle_timeout": "3s", "stall_timeout": "10s", "engine_args": "--threads 1"}
"""On one thread a batch takes about a second, and is slowed least by the tests that run beside it."""
_MODELS = [
    {"name": "simulated", "engine": "simulated", **SHAPE},
    CHAT_MODEL | {"engine_args": "--log-verbosity 4"},
    {"name": "embed-simulated", "engine": "simulated", "context": 512, **EMBED},
    EMBEDDING_MODEL | _EMBEDDER_SETTINGS,
]
_VLLM_MODELS = [
    {"name": "vllm", "source": SMOL, **_ON_CPU, **SHAPE},
    {"name": "embed-vllm", "source": minilm.EMBEDDER, **_ON_CPU, **EMBED},
    {"name": "rerank-vllm", "source": minilm.RERANKER, **_ON_CPU, **RERANK},
]


@pytest.fixture(scope="package")
def server(tmp_path_factory, llama_server):
    models = _MODELS + (_VLLM_MODELS if WITH_VLLM else [])
    models += [
        {"name": "embed-256", "source": minilm.write_embedder(tmp_path_factory.mktemp("embedder")), **EMBED},
        {"name": "rerank-onnx", "source": minilm.write_reranker(tmp_path_factory.mktemp("reranker")), **RERANK},
    ]
    config = {"gateway": {"load_timeout": "10m"}, "models": models}
    with WithoutRay(tmp_path_factory.mktemp("cluster"), config) as server:
        for name in (model["name"] for model in models if "min_replicas" not in model):
            until(lambda name=name: server.engines(name), DOWNLOAD_PATIENCE_S)
        yield server
    assert server.processes(str(server.paths.run)) == set()  # Each engine is given a socket in that folder.


@pytest.fixture
def tenant(server):
    return server.tenant()


@pytest.fixture
def own_gguf(tmp_path):
    """Copies the small model, so that a test may damage it."""
    store = ModelStore(Paths.find().models, CacheConfig())
    converted = store.fetch(ModelConfig(name="m", source=SMOL), ignore_progress, as_gguf=True)
    return shutil.copy(converted.path, tmp_path / "own.gguf")
