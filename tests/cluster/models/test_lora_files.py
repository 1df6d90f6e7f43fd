"""Fetching LoRA adapters, and refusing those with which llama.cpp would not start or would answer wrongly."""

import gguf
import pytest

from cluster.common.errors import SlotbookError
from cluster.config.models import ModelConfig
from cluster.config.schema import CacheConfig
from cluster.models.actor import ModelCache
from cluster.models.store import ModelStore
from tests.support.builders import gpu
from tests.support.tiny_models import write_lora, write_tiny_model


@pytest.fixture
def base(tmp_path):
    return write_tiny_model(tmp_path / "base")


@pytest.fixture
def fetch(paths, base):
    def fetch(source, as_gguf=True, **keys):
        models = ModelConfig(name="m", source=str(base)), ModelConfig(name="lora", source=str(source), **keys)
        return ModelStore(paths.models, CacheConfig()).fetch_lora(*models, as_gguf=as_gguf)

    return fetch


def test_a_gguf_adapter_is_taken_as_it_is_by_llama_cpp_only(fetch, base, tmp_path):
    def tensors(weights):
        return {tensor.name: tensor.data.tolist() for tensor in gguf.GGUFReader(weights.path).tensors}

    converted = fetch(write_lora(tmp_path / "lora", base))
    assert tensors(fetch(converted.path)) == tensors(converted) != {}
    with pytest.raises(SlotbookError, match="vLLM cannot load"):
        fetch(converted.path, as_gguf=False)


@pytest.mark.parametrize("settings", [{"use_dora": True}, {"init_lora_weights": "pissa_niter_4"}])
def test_what_is_more_than_plain_lora_is_refused(fetch, base, tmp_path, settings):
    with pytest.raises(SlotbookError, match="more than plain LoRA"):
        fetch(write_lora(tmp_path / "lora", base, **settings))


def test_wrong_and_damaged_files_are_named(fetch, base, paths, tmp_path):
    lora = write_lora(tmp_path / "lora", base)
    with pytest.raises(SlotbookError, match="has the SHA-256"):
        fetch(lora, sha256="0" * 64)
    with pytest.raises(SlotbookError, match="is no LoRA adapter"):
        fetch(base)
    with pytest.raises(SlotbookError, match="under its base's adapters"):
        ModelStore(paths.models, CacheConfig()).inspect(ModelConfig(name="m", source=str(lora)))
    with pytest.raises(SlotbookError, match="does not fit this model"):
        fetch(write_lora(tmp_path / "wide", write_tiny_model(tmp_path / "other", intermediate_size=128)))
    (lora / "adapter_model.safetensors").write_bytes(b"cut short")
    with pytest.raises(SlotbookError, match="damaged"):
        fetch(lora)


def test_only_an_adapters_own_files_come_from_the_hub_and_their_hashes_are_checked(fetch, base, hub, tmp_path):
    (write_lora(tmp_path / "lora", base) / "optimizer.pt").write_bytes(b"large")
    hub.publish("acme/lora", tmp_path / "lora")
    hub.tamper = lambda name, content: content[::-1] if name.endswith(".safetensors") else content
    with pytest.raises(SlotbookError, match=r"adapter_model\.safetensors"):
        fetch("acme/lora", as_gguf=False)
    hub.tamper = lambda name, content: content
    fetched = fetch("acme/lora", as_gguf=False)
    assert {name for name, _ in hub.downloads} == {"adapter_config.json", "adapter_model.safetensors"}
    assert fetched.path.read_bytes() == (tmp_path / "lora/adapter_model.safetensors").read_bytes()


async def test_a_pull_fetches_the_adapters_and_one_that_fails_spares_its_base(paths, base, hub, tmp_path, caplog):
    hub.publish("acme/lora", write_lora(tmp_path / "lora", base))
    config = ModelConfig(name="m", source=str(base), adapters={"good": "acme/lora", "bad": str(base)})
    cache = ModelCache([gpu("a", kind="gpu")], paths, CacheConfig())
    await cache.pull(config)
    assert (await cache.fetch(config)).folder == base
    assert {name for name, _ in hub.downloads} == {"adapter_config.json", "adapter_model.safetensors"}
    assert "The adapter bad was not pulled" in caplog.text
