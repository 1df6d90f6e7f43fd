from dataclasses import dataclass, fields, replace

import pytest

from cluster.common.units import GIB
from cluster.config.models import ModelConfig
from cluster.protocol.devices import Device
from cluster.protocol.engines import EngineSpec, Footprint
from cluster.protocol.host_policy import RULES, model_refusal, spec_refusal
from cluster.protocol.models import ModelMetadata

GPU = Device("GPU-1", "home", "gpu", "RTX", 24 * GIB)
METADATA = ModelMetadata("safetensors", "abc", "llama", 4096, GIB, 2, ())


def model(**keys):
    return ModelConfig(**{"name": "org/m:7b", "source": "org/m", **keys})


def spec(model, engine="vllm", metadata=METADATA, **changes):
    return EngineSpec(model, engine, 4096, 4, (GPU,), Footprint(GIB, GIB, GIB, 4096), metadata, **changes)


@pytest.mark.parametrize("kind", RULES)
def test_every_field_that_a_host_is_sent_has_a_rule(kind):
    """Name a new field in host_policy.py: as harmless if it reaches no command, path or URL, or else with a rule."""
    assert set(getattr(kind, "model_fields", None) or (part.name for part in fields(kind))) == set(RULES[kind])


def test_a_field_with_no_rule_is_refused():
    @dataclass(frozen=True)
    class Newer(ModelMetadata):
        plugin: str = ""

    assert "plugin" in spec_refusal(spec(model(), metadata=Newer(**vars(METADATA))), set())


def test_ordinary_models_need_no_permission():
    keys = {"revision": "refs/pr/3", "quantization": "awq_marlin", "kv_cache_dtype": "fp8", "tool_parser": "hermes"}
    assert spec_refusal(spec(model(**keys, adapters={"sql": "org/lora"}), tool_parser="hermes"), set()) is None
    gguf = replace(METADATA, format="gguf", projector="f16/mmproj-F16.gguf")
    assert spec_refusal(spec(model(source="org/m/m-Q4_K_M.gguf"), "llamacpp", gguf), set()) is None
    assert model_refusal(model(engine="simulated", engine_args="--step-ms 2 --seed -1 --noise=0.1"), set()) is None


@pytest.mark.parametrize(
    ("keys", "permission"),
    [
        ({"source": "/home/owner/secrets"}, "local-paths"),
        ({"source": "~/model"}, "local-paths"),
        ({"adapters": {"sql": "/etc"}}, "local-paths"),
        ({"engine_env": {"LD_PRELOAD": "/tmp/x.so"}}, "engine-env"),
        ({"engine_args": "--trust_remote_code"}, "--trust-remote-code"),
        ({"engine_args": "--chat-template=/etc/passwd"}, "--chat-template"),
        ({"engine_args": "--step-ms 1"}, "--step-ms"),
        ({"engine_args": ["another-name"]}, "engine-args"),
        ({"engine": "simulated", "engine_args": "--memory-folder /home/owner"}, "--memory-folder"),
    ],
)
def test_anything_more_needs_the_permission_that_the_refusal_names(keys, permission):
    assert f"{permission}`" in model_refusal(model(**keys), {"hub-token"})
    assert model_refusal(model(**keys), {permission}) is None


def test_a_flag_that_is_allowed_brings_no_other_with_it():
    for arguments in ("--dtype half --config x.yaml", "--dtype.x half", "--dtype -q", "--dtype --_x"):
        assert spec_refusal(spec(model(engine_args=arguments)), {"--dtype"})


@pytest.mark.parametrize("key", ["revision", "quantization", "kv_cache_dtype", "tool_parser", "reasoning_parser"])
@pytest.mark.parametrize("value", ["--trust-remote-code", "a/../../b", "/etc", "a\nb"])
def test_a_name_cannot_be_a_flag_or_leave_its_folder(key, value):
    assert key in model_refusal(model(**{key: value}), {"engine-args"})


def test_what_the_cluster_worked_out_is_checked_too():
    assert spec_refusal(spec(model(), tool_parser="--trust-remote-code"), set())
    assert spec_refusal(spec(model(), metadata=replace(METADATA, projector="a/../../../x.gguf")), set())
    assert spec_refusal(spec(model(), metadata=replace(METADATA, projector="/home/owner/x.gguf")), set())
    assert spec_refusal(spec(model(engine="simulated", engine_args="--seed 1"), "vllm"), set())
    assert spec_refusal(replace(spec(model()), devices=()), set())
