import codecs
import pickle

import pytest

from cluster.common.errors import SlotbookError
from cluster.config.file import load_config
from cluster.config.models import ModelConfig
from cluster.config.schema import Config
from tests.support.locations import CONFIGS

CLEAN = "# Grüße\nmodels:\n  - name: m\n    source: a/b\n    slots: 2\n"


@pytest.fixture
def load(tmp_path):
    def load(content):
        (tmp_path / "c.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return load_config(tmp_path / "c.yaml")

    return load


def test_the_cpu_example_is_the_default():
    assert load_config(CONFIGS / "cpu.yaml") == load_config(None)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n").encode(),
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.rstrip().encode(),
        CLEAN.replace("2", '"2"').encode(),
        f"---\nprices:\ngateway:\n{CLEAN}    engine_args:\n".encode(),
    ],
)
def test_a_file_as_people_save_it_reads_as_a_clean_one(load, saved):
    assert load(saved) == load(CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("slots", "slot"), "models[0].slot (line 5): unknown key. Did you mean slots?"),
        (CLEAN.replace("models", "modles"), "modles (line 2): unknown key. Did you mean models?"),
        (CLEAN + "    prices: {zzz: 1}", "models[0].prices.zzz (line 6): unknown key. The keys here are input_mtok"),
        (CLEAN + "    prices: {input_mtok: 1, cached_input_mtok: 2}", "cached_input_mtok is above input_mtok"),
        (CLEAN.replace("2", "four"), "models[0].slots (line 5): should be a whole number"),
        (CLEAN.replace("2", "true"), "not true or false"),
        (CLEAN.replace("2", "0"), "greater than or equal to 1, but is 0"),
        (CLEAN.replace("name: m", "name: 3.10"), "models[0].name (line 3): should be text (put it in quotes)"),
        (CLEAN + "    slots: 3\n", 'line 6 is not valid YAML: found duplicate key "slots"'),
        (CLEAN.replace("    slots", "\tslots"), "line 5 is not valid YAML"),
        (CLEAN.encode("cp1252"), "is not UTF-8 text"),
        (CLEAN + "prices: {gpu_hour: '2,50'}", "'2,50' is not an amount"),
        (CLEAN + "    idle_timeout: '5'", "Give it a unit"),
        (CLEAN + "    engine_args: [--max_num_seqs=8]", "use the model's slots key"),
        (CLEAN + "    max_replicas: 1\n    min_replicas: 2", "max_replicas is below min_replicas"),
        (CLEAN + "    revision: 2024-13-45", "not valid YAML"),
        (CLEAN + "  - {name: m, source: c/d}", "two models are named 'm'"),
        (CLEAN.replace("a/b", "https://example.org/m"), "is not a source"),
        ("models: [{name: m}]", "needs a source, providers, or engine: simulated"),
        ("models: [{name: m, providers: [{url: 'localhost:9000'}]}]", "is not a base URL"),
        ("models: [{name: m, providers: [{url: 'http://u:secret@h/v1'}]}]", "must hold no key"),
        ("models: {name: m}", "should be a list"),
        ("", "holds no configuration"),
        ("#" * 2**21, "larger than 1 MiB"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_mistake_is_named_with_its_place(load, content, message):
    with pytest.raises(SlotbookError) as refusal:
        load(content)
    assert message in str(refusal.value)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    "written",
    [
        "--seed 1 --enforce-eager --no-enable-prefix-caching --hf-overrides '{\"a\": 1}'",
        ["--seed", 1, "--enforce-eager", "--no-enable-prefix-caching", "--hf-overrides", {"a": 1}],
        ["--seed 1", "--enforce-eager", "--no-enable-prefix-caching", '--hf-overrides {"a": 1}'],
        {"seed": 1, "enforce_eager": True, "enable-prefix-caching": False, "--hf-overrides": {"a": 1}},
    ],
)
def test_engine_args_may_be_written_in_any_usual_way(written):
    expected = ("--seed", "1", "--enforce-eager", "--no-enable-prefix-caching", "--hf-overrides", '{"a": 1}')
    assert ModelConfig(name="m", source="a/b", engine_args=written).engine_args == expected


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("./weights", "{folder}/weights"),
        ("c.yaml", "{folder}/c.yaml"),
        ("https://huggingface.co/a/b/", "a/b"),
        ("https://huggingface.co/a/b/blob/main/q.gguf", "a/b/q.gguf"),
    ],
)
def test_a_source_means_the_same_from_any_folder(load, tmp_path, written, meant):
    assert load(CLEAN.replace("a/b", written)).models[0].source == meant.format(folder=tmp_path)


def test_a_model_that_crosses_to_an_actor_keeps_what_was_written():
    default, written = (ModelConfig(name="m", engine="simulated", **keys) for keys in ({}, {"context": 4096}))
    assert [pickle.loads(pickle.dumps(m)).model_fields_set for m in (default, written)] == [
        {"name", "engine"},
        {"name", "engine", "context"},
    ]


def test_enumerated_values_are_taken_in_any_letter_case():
    def config(case):
        provider = {"url": "http://127.0.0.1:9", "dialect": case("vllm")}
        model = {"name": "m", "source": "a/b", "engine": case("vllm"), "task": case("embed"), "providers": [provider]}
        hook = {"url": "http://127.0.0.1:9", "secret_env": "S", "events": case("balance.low, booking.failed")}
        grant = {"subjects": "s", "role": case("reader")}
        oidc = {"issuer": "http://127.0.0.1:9", "client_id": "c", "grants": [grant]}
        return Config(models=[model | {"kv_cache_dtype": case("fp8")}], webhooks=[hook], oidc=oidc)

    assert config(str.upper) == config(str.title) == config(str.lower)
