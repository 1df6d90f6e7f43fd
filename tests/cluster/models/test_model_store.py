import hashlib
import json
import shutil

import pytest

from cluster.common.errors import SlotbookError
from cluster.config.models import ModelConfig
from cluster.config.schema import CacheConfig
from cluster.models.hub import list_repo
from cluster.models.prepare import inspect_for
from cluster.models.store import ModelStore
from cluster.protocol.models import Layers, context_of, ignore_progress
from tests.support.builders import gpu
from tests.support.tiny_models import write_tiny_model

CPU = gpu("cpu", kind="cpu")


@pytest.fixture
def store(paths):
    return ModelStore(paths.models, CacheConfig())


@pytest.fixture
def tiny(tmp_path):
    return write_tiny_model(tmp_path / "tiny")


def model(source="acme/tiny", **keys):
    return ModelConfig(name="m", source=str(source), **keys)


def fetch(store, config=None, as_gguf=False, on_progress=ignore_progress):
    return store.fetch(config or model(), on_progress, as_gguf=as_gguf)


def weights_downloads(hub):
    return [start for name, start in hub.downloads if not name.endswith(".json")]


def test_once_fetched_a_model_needs_no_network_and_stays_at_its_revision(hub, store, tiny):
    commit = hub.publish("acme/tiny", tiny)
    first = fetch(store, as_gguf=True)
    made_at = first.path.stat().st_mtime_ns
    hub.publish("acme/tiny", {"model.gguf": b"moved on"})
    hub.authorizations.clear()
    assert (fetch(store, as_gguf=True), store.inspect(model()).revision) == (first, commit)
    assert (first.path.stat().st_mtime_ns, hub.authorizations) == (made_at, [])


def test_two_first_starts_agree_on_a_revision_though_the_branch_moves(hub, store, tiny, paths, monkeypatch):
    def overtaken(repo, revision):
        monkeypatch.setattr("cluster.models.hub.list_repo", list_repo)
        ModelStore(paths.models, CacheConfig()).inspect(model())
        (tiny / "notes.txt").write_text("moved on")
        assert hub.publish("acme/tiny", tiny) != commit
        return list_repo(repo, revision)

    commit = hub.publish("acme/tiny", tiny)
    monkeypatch.setattr("cluster.models.hub.list_repo", overtaken)
    assert [store.inspect(model()).revision for _ in range(2)] == [commit] * 2


def test_metadata_is_read_without_the_weights(hub, store, tiny):
    hub.publish("acme/tiny", tiny)
    metadata = store.inspect(model())
    assert (metadata.longest_context, metadata.layers, weights_downloads(hub)) == (512, (Layers(2, 2, 2 * 32),), [])


@pytest.mark.parametrize(
    ("keys", "max_seq_length", "model_max_length", "context"),
    [
        ({"task": "embed"}, 256, 512, 256),
        ({"task": "rerank"}, None, 510, 510),
        ({"task": "embed"}, None, 1e30, 512),
        ({"task": "embed", "context": 512}, 256, 512, 512),
        ({"task": "generate"}, 256, 256, 512),
    ],
)
def test_a_pooling_models_context_is_by_default_that_of_sentence_transformers(
    hub, store, tiny, keys, max_seq_length, model_max_length, context
):
    (tiny / "tokenizer_config.json").write_text(json.dumps({"model_max_length": model_max_length}))
    if max_seq_length:
        (tiny / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": max_seq_length}))
    hub.publish("acme/tiny", tiny)
    assert context_of(model(**keys), store.inspect(model(**keys))) == context


def test_a_single_gguf_file_with_its_parts(hub, store, tiny):
    gguf = fetch(store, model(tiny), as_gguf=True).path.read_bytes()
    parts = {"q4/m-Q4-00001-of-00002.gguf": gguf, "q4/m-Q4-00002-of-00002.gguf": b"rest"}
    hub.publish("acme/many", {"m-Q8.gguf": gguf, **parts})
    assert store.inspect(model("acme/many/m-Q8.gguf")).layers == (Layers(2, 2, 2 * 32),)
    path = fetch(store, model("acme/many", quantization="q4"), as_gguf=True).path
    assert sorted(part.read_bytes() for part in path.parent.iterdir()) == [gguf, b"rest"]
    with pytest.raises(SlotbookError, match=r"one of: m-Q8\.gguf, q4/m-Q4-00001"):
        fetch(store, model("acme/many"), as_gguf=True)


@pytest.mark.parametrize("victim", ["model.safetensors", "tokenizer.json"])
def test_a_file_that_does_not_match_the_hubs_hash_never_appears(hub, store, tiny, paths, victim):
    hub.publish("acme/tiny", tiny)
    hub.tamper = lambda name, content: content[::-1] if name == victim else content
    with pytest.raises(SlotbookError, match="size or hash other than the hub lists"):
        fetch(store)
    assert list(paths.models.rglob(f"{victim}*")) == []


@pytest.mark.parametrize("as_gguf", [False, True])
def test_a_cached_file_that_was_damaged_is_made_good(hub, store, tiny, as_gguf):
    hub.publish("acme/tiny", tiny)
    file = fetch(store, as_gguf=as_gguf).path
    whole = file.read_bytes()
    file.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    assert store.is_intact(model(), as_gguf=as_gguf) is False
    fetch(store, as_gguf=as_gguf)
    assert file.read_bytes() == whole


@pytest.mark.parametrize("honours_range", [True, False])
def test_a_broken_download_resumes(hub, store, tiny, honours_range):
    hub.publish("acme/tiny", tiny)
    hub.cut_after, hub.honours_range = 200_000, honours_range
    assert fetch(store).path.read_bytes() == (tiny / "model.safetensors").read_bytes()
    assert [start > 0 for start in weights_downloads(hub)] == [False, honours_range]


def test_sha256_pins_the_weights(store, tiny):
    right = hashlib.sha256((tiny / "model.safetensors").read_bytes()).hexdigest()
    assert fetch(store, model(tiny, sha256=right.upper())).folder == tiny
    with pytest.raises(SlotbookError, match=f"has the SHA-256 {right}"):
        fetch(store, model(tiny, sha256="0" * 64))


def test_remote_code_is_fetched_only_if_the_operator_allows_it(hub, store, tiny):
    (tiny / "modeling.py").write_text("print('hello')")
    hub.publish("acme/tiny", tiny)
    assert not (fetch(store).folder / "modeling.py").exists()
    assert (fetch(store, model(engine_args=["--trust-remote-code"])).folder / "modeling.py").exists()


def test_a_full_disk_is_refused_before_the_download(hub, store, tiny, monkeypatch):
    hub.publish("acme/tiny", tiny)
    usage = shutil.disk_usage(tiny)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(SlotbookError, match=r"disk is too full.*SLOTBOOK_CACHE_DIR"):
        fetch(store)
    assert hub.downloads == []


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"source": "acme/typo"}, "acme/typo was not found on the hub"),
        ({"source": "acme/gated"}, "acme/gated is gated. Accept its terms"),
        (
            {"source": "acme/gpt"},
            "which is a GPT2LMHeadModel. Use a GGUF file as the source, or serve the model with vLLM",
        ),
        ({"source": "acme/empty"}, "has no safetensors or GGUF weights"),
        ({"source": "acme/junk"}, "does not start as a GGUF file does"),
        ({"source": "/no/such/model"}, "does not exist"),
        ({"revision": "v9"}, "has no revision v9"),
        ({"context": 513}, "supports at most 512. Set its context to 512 or less"),
        ({"quantization": "q4_k_m"}, "cannot convert to q4_k_m"),
    ],
)
def test_a_model_that_cannot_run_is_refused_before_its_weights_are_fetched(hub, store, tiny, keys, message):
    hub.publish("acme/tiny", tiny)
    hub.publish("acme/gated", tiny)
    hub.gated.add("acme/gated")
    gpt = json.dumps({"architectures": ["GPT2LMHeadModel"]}).encode()
    hub.publish("acme/gpt", {"config.json": gpt, "model.safetensors": b"x"})
    hub.publish("acme/empty", {"README.md": b"x"})
    hub.publish("acme/junk", {"m.gguf": b"<html>Sign in</html>"})
    with pytest.raises(SlotbookError, match=message) as refusal:
        inspect_for(store, model(**keys), [CPU])
    assert "hf_testtoken" not in str(refusal.value)
    assert "model.safetensors" not in dict(hub.downloads)


def test_space_for_the_conversion_is_demanded_before_the_download(hub, paths, tiny):
    hub.publish("acme/tiny", tiny)
    store = ModelStore(paths.models, CacheConfig(quota=sum(file.stat().st_size for file in tiny.iterdir()) + 1000))
    with pytest.raises(SlotbookError, match="quota"):
        fetch(store, as_gguf=True)
    assert weights_downloads(hub) == []


def test_with_no_network_only_a_simulation_goes_on(hub, store):
    hub.close()
    with pytest.raises(SlotbookError, match="The first start needs the network"):
        inspect_for(store, model(), [CPU])
    assert inspect_for(store, model(), [gpu("simulated")]) is None
