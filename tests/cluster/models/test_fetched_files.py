"""Which of a repository's files are fetched, and how the hub's limits are got through."""

import json

import pytest
from huggingface_hub import constants

from cluster.common.errors import SlotbookError
from cluster.common.units import GIB, MIB
from cluster.config.models import ModelConfig
from cluster.config.schema import CacheConfig
from cluster.devices.fit import engine_spec
from cluster.engines.adapter import EngineLaunch, EngineProgram, adapter_for
from cluster.models import hub as hub_module
from cluster.models.listing import INDEX
from cluster.models.prepare import check_fit, fetch_for
from cluster.models.store import ModelStore
from cluster.protocol import engine_choice
from cluster.protocol.devices import Device
from cluster.protocol.engines import DeviceStatus
from cluster.protocol.models import ignore_progress
from tests.support.builders import gpu
from tests.support.reciting_model import write_reciting_model

GPU, CPU = gpu("gpu", kind="gpu"), gpu("cpu", kind="cpu")


@pytest.fixture
def store(paths):
    return ModelStore(paths.models, CacheConfig())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_reciting_model(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture
def settings(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.json")}


def model(source="acme/m", **keys):
    return ModelConfig(name="m", source=str(source), **keys)


def fetch(store, config=None, on_progress=ignore_progress):
    return store.fetch(config or model(), on_progress, as_gguf=False)


def names(folder, pattern):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob(pattern))


def index(*shards):
    return {INDEX: json.dumps({"weight_map": dict(enumerate(shards))}).encode()}


def weights(*files):
    return {f"{name}.safetensors": b"1234" for name in files}


@pytest.mark.parametrize("is_local", [False, True], ids=["hub", "folder"])
def test_exactly_the_shards_that_the_index_names(hub, store, settings, tmp_path, is_local):
    shards = sorted(weights("model-00001-of-00002", "model-00002-of-00002", "mtp", "vision/tower"))
    files = settings | dict.fromkeys(shards, b"1234") | index(*shards, shards[0])
    files |= weights("model", "model-00001-of-00003", "consolidated")
    hub.publish("acme/m", files)
    for name, content in files.items():
        (tmp_path / "own" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "own" / name).write_bytes(content)
    config = model(tmp_path / "own" if is_local else "acme/m")
    assert store.inspect(config).weights_bytes == 4 * len(shards)
    assert is_local or names(fetch(store, config).folder, "*.safetensors") == shards


def test_an_index_brings_in_no_pickle_and_no_code(hub, store, settings):
    named = {"pytorch_model.bin": b"pickle", "modeling.py": b"code"}
    hub.publish("acme/m", settings | weights("model") | named | index(*named))
    assert not {*named, INDEX} & set(names(fetch(store).folder, "*"))


def test_an_index_that_outlived_its_shards_is_left_behind(hub, store, settings):
    hub.publish("acme/m", settings | weights("model") | index("model-00001-of-00002.safetensors"))
    assert names(fetch(store).folder, "model.*") == ["model.safetensors"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (index("a.safetensors", "b.safetensors"), r"lacks b\.safetensors, which its"),
        (index("../b.safetensors"), r"lacks \.\./b\.safetensors"),
        ({INDEX: b"[]"}, "index.json of acme/m is damaged"),
    ],
)
def test_a_bad_index_is_refused(hub, store, settings, files, message):
    hub.publish("acme/m", settings | weights("a") | files)
    with pytest.raises(SlotbookError, match=message):
        store.inspect(model())


def test_a_model_with_only_mistrals_tokenizer_comes_in_mistrals_format(hub, store, settings):
    own = {"config.json": settings["config.json"], "tekken.json": b"{}", "params.json": b"{}"}
    hub.publish("acme/m", own | weights("consolidated", "model-1") | index("model-1.safetensors"))
    assert names(fetch(store).folder, "*.safetensors") == ["consolidated.safetensors"]
    assert store.inspect(model()).tool_parser == "mistral"


@pytest.mark.parametrize(
    ("keys", "projector"), [({}, "mmproj-F16.gguf"), ({"engine_args": "--no-mmproj"}, None)], ids=["default", "off"]
)
def test_a_gguf_models_projector_is_fetched_counted_and_passed(hub, store, folder, paths, keys, projector):
    gguf = store.fetch(model(folder), ignore_progress, as_gguf=True).path.read_bytes()
    projectors = {f"mmproj-{kind}.gguf": b"1234" for kind in ("BF16", "F16", "F32", "Q8_0")}
    hub.publish("acme/m", {"q4/m-Q4.gguf": gguf, "m-Q8.gguf": gguf, **projectors})
    config = model("acme/m/q4/m-Q4.gguf", **keys)
    metadata, fetched = store.inspect(config), fetch(store, config)
    assert (metadata.weights_bytes - len(gguf), metadata.template_has_tools) == (4 if projector else 0, True)
    assert names(fetched.folder, "mmproj*") == ([projector] if projector else [])
    spec = engine_spec(config, metadata, (CPU,), GIB)
    command = adapter_for("llamacpp").command(EngineLaunch(spec, EngineProgram(folder, ""), fetched, folder, paths))
    assert (f"--mmproj {fetched.folder}/mmproj-F16.gguf" in " ".join(command)) == bool(projector)
    assert ("--batch-size" in command) != bool(projector)  # An image may have to be read in one step.


def test_a_lone_file_on_disk_takes_no_projector_from_beside_it(store, folder, tmp_path):
    (own := tmp_path / "own").mkdir()
    (own / "m.gguf").write_bytes(store.fetch(model(folder), ignore_progress, as_gguf=True).path.read_bytes())
    (own / "mmproj-F16.gguf").write_bytes(b"1234")
    assert [store.inspect(model(source)).projector for source in (own / "m.gguf", own)] == [None, "mmproj-F16.gguf"]


@pytest.mark.parametrize(
    ("graph_bytes", "keys", "has_gpu", "engine"),
    [
        (2000, {}, True, "vllm"),
        (2000, {}, False, "onnx"),
        (2000, {"gpus": 0}, True, "onnx"),
        (2000, {"quantization": "int8"}, True, "onnx"),
        (500, {}, True, "onnx"),
        (500, {"gpus": 1}, True, "vllm"),
    ],
)
def test_an_embedder_with_both_formats(hub, store, settings, monkeypatch, graph_bytes, keys, has_gpu, engine):
    monkeypatch.setattr(engine_choice, "_SMALL_GRAPH_BYTES", 1000)
    graphs = dict.fromkeys(("onnx/model.onnx", "onnx/model_int8.onnx"), bytes(graph_bytes))
    hub.publish("acme/m", settings | weights("model") | graphs)
    cpu = Device("cpu", "node", "cpu", "CPU", 8 * GIB, bookable=not has_gpu)
    config = model(task="embed", **keys)
    fit = check_fit(config, store, [DeviceStatus(device) for device in [GPU] * has_gpu + [cpu]])
    assert (fit.engine, fit.device) == (engine, GPU if engine == "vllm" else cpu)
    fetched = fetch_for(store, config, fit.device, fit.metadata, ignore_progress)
    assert fetched.path.suffix == (".safetensors" if engine == "vllm" else ".onnx")
    assert len(names(fetched.folder, "*.onnx") + names(fetched.folder, "*.safetensors")) == 1


class Stop(Exception):
    """A test cancels a fetch with this."""


def test_a_file_too_large_for_http_comes_through_xet_and_resumes(hub, store, settings, paths, monkeypatch):
    hub.xet_above = MIB
    monkeypatch.setattr(constants, "MAX_HTTP_DOWNLOAD_SIZE", MIB)
    content = bytes(range(251)) * 9000
    hub.publish("acme/m", settings | {"model.safetensors": content})
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    with pytest.raises(SlotbookError, match="Unset HF_HUB_DISABLE_XET"):
        fetch(store)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    (partial,) = paths.models.rglob("model.safetensors.partial")
    partial.write_bytes(content[:100_000])
    assert fetch(store).path.read_bytes() == content
    assert [start for name, start in hub.downloads if name == "model.safetensors"] == [100_000]
    assert not [path for path in hub.paths if "telemetry" in path]


@pytest.fixture
def waits(monkeypatch):
    monkeypatch.setattr(hub_module, "_TICK_S", 0)


def test_a_rate_limit_is_waited_out(hub, store, settings, waits):
    hub.publish("acme/m", settings | weights("a") | index("a.safetensors"))
    limit = {"ratelimit": '"resolvers";r=0;t=200'}
    hub.limited = [("revision", {}), (INDEX, {"retry_after": "9"}), ("config.json", {}), *[("a.safe", limit)] * 3]
    ticks = []
    assert fetch(store, on_progress=ticks.append).path.read_bytes() == b"1234"
    assert hub.limited == []
    assert sum(tick.file == "a.safetensors" and not tick.done_bytes for tick in ticks) == 3 * 201


def test_the_wait_is_bounded_and_can_be_cancelled(hub, store, settings, waits):
    def cancel(progress):
        if progress.file == "a.safetensors":
            raise Stop

    hub.publish("acme/m", settings | weights("a"))
    hub.limited = [("a.safe", {"retry_after": "300"})] * 9
    with pytest.raises(Stop):
        fetch(store, on_progress=cancel)
    with pytest.raises(SlotbookError, match=r"HTTP 429.*Set HF_TOKEN"):
        fetch(store)
    assert len(hub.limited) == 9 - 1 - 3
