import inspect
import json
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import pytest

from cluster.common.errors import Forbidden, Invalid, Unauthenticated
from cluster.config.models import ModelConfig
from cluster.models.actor import ModelCache
from cluster.protocol.engines import DeviceStatus, EngineSpec, EngineStatus, Footprint
from cluster.protocol.hosts import HostCall, HostReport
from cluster.protocol.models import CacheStatus, Layers, ModelMetadata, cache_key
from cluster.runtime.owner import RuntimeOwner
from cluster.tunnel import messages
from cluster.tunnel.messages import ARGUMENTS, UPDATE, EncodedCall, Update
from cluster.tunnel.values import MalformedValue
from tests.support.builders import gpu

NOW = datetime(2027, 1, 2, tzinfo=UTC)
MODEL = ModelConfig(name="m", source="org/m", slots=4, idle_timeout="90s", adapters={"a": "org/a"}, engine_args="-x 1")
METADATA = ModelMetadata("safetensors", "abc", "Llama", 8192, 1 << 30, 2, (Layers(32, 8, 256),))
SPEC = EngineSpec(MODEL, "vllm", 4096, 4, (gpu("g", "lab"),), Footprint(1, 2, 3, 4), replace(METADATA, draft=METADATA))
REPORT = HostReport(
    (DeviceStatus(SPEC.devices[0], engines=(EngineStatus(SPEC, "ready", NOW, NOW, 5, start_s=1.5),)),),
    {cache_key(MODEL): CacheStatus(MODEL, True, METADATA)},
)


def tampered(old, new):
    text = UPDATE.encode(Update(REPORT)).decode()
    assert old in text
    return text.replace(old, new).encode()


def test_a_report_arrives_equal_and_with_the_same_keys_written():
    report = UPDATE.decode(UPDATE.encode(Update(REPORT))).report
    assert report == REPORT
    assert report.devices[0].engines[0].spec.model.model_fields_set == MODEL.model_fields_set


@pytest.mark.parametrize(
    ("method", "arguments"),
    [("start", (SPEC,)), ("drain", ("m@g", NOW)), ("drain", ("m@g", None)), ("retain", (frozenset(), frozenset("ab")))],
)
def test_a_call_arrives_with_its_types(method, arguments):
    call = HostCall("1", "lab", "g", method, arguments)
    assert EncodedCall.of(call).decode() == call


@pytest.mark.parametrize("method", ARGUMENTS)
def test_each_method_takes_as_many_arguments_as_travel(method):
    parameters = inspect.signature(getattr(RuntimeOwner, method, None) or getattr(ModelCache, method)).parameters
    assert ARGUMENTS[method]._adapter.json_schema()["maxItems"] == len(parameters) - 1


@pytest.mark.parametrize("method", ["start_workspace", "allocate", "receive", "close"])
def test_no_other_method_can_be_called(method):
    with pytest.raises(Invalid, match="has no call"):
        EncodedCall("1", "lab", "g", method, "[]").decode()


def test_the_fields_of_a_later_release_are_ignored():
    assert UPDATE.decode(tampered('"slots":', '"later":[1],"slots":')).report == REPORT


def test_a_path_that_a_host_names_is_not_looked_up(monkeypatch):
    data = tampered('"org/m"', '"/net/elsewhere/m"')
    with monkeypatch.context() as patch:
        patch.setattr(Path, "resolve", lambda *_: pytest.fail("The path was looked up."))
        assert UPDATE.decode(data).report.cache[cache_key(MODEL)].model.source == "/net/elsewhere/m"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("00:00:00Z", "00:00:00"),
        ("2027-", "9999-"),
        ("1.5", "NaN"),
        ("1.5", "1e999"),
        ("1.5", "-1"),
        ('"memory_bytes":5', f'"memory_bytes":{1 << 64}'),
        ('"ready"', '"\\u001b[2J"'),
        ("Llama", "x" * 70_000),
        ("Llama", "\\ud800"),
        ('"engines":[', '"engines":[' + "0," * 60_000),
        ('"engines":[', '"engines":' + "[" * 10_000),
        ('"org/m"', '"~nobody/m"'),
    ],
    ids=lambda text: text[:20],
)
def test_a_value_that_would_break_its_readers_is_refused(old, new):
    with pytest.raises(MalformedValue) as refused:
        UPDATE.decode(tampered(old, new))
    assert len(refused.value.message) < 300
    assert refused.value.message.isprintable()


def test_a_goodbye_arrives_as_its_kind_and_cannot_write_to_the_terminal():
    refusal = messages.decode_goodbye(messages.encode_goodbye(Unauthenticated("invalid_host_token", "No\x1b[2J.")))
    assert (type(refusal), refusal.code, refusal.message) == (Unauthenticated, "invalid_host_token", "No[2J.")
    unknown = json.dumps({"kind": "SystemExit", "code": "c", "message": "m"}).encode()
    assert {type(messages.decode_goodbye(data)).__name__ for data in (unknown, b"", b"\xff")} == {"Unavailable"}


@pytest.mark.parametrize("protocol", ["", "0", str(messages.PROTOCOL + 1), "one"])
def test_another_protocol_is_refused_with_the_version_to_install(protocol):
    with pytest.raises(Forbidden, match=f"runs Slotbook 9.0.*cluster's {messages.VERSION}"):
        messages.require_same_protocol(protocol, "9.0")
