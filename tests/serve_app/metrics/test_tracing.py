"""Traces reach a collector by OTLP, continue the client's, and hold no text."""

import socket

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

from cluster.config.schema import GatewayConfig
from serve_app.common.request_record import RequestRecord
from serve_app.metrics.tracing import Tracer
from tests.support.builders import NOW, gpu, model
from tests.support.fake_provider import FakeProvider
from tests.support.local_http import LocalHttp
from tests.support.standalone import Standalone
from tests.support.waiting import eventually, until

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
SECRET = [{"role": "user", "content": "xyzzy-plugh"}]


class Collector(LocalHttp):
    def __init__(self):
        self.received, self.status = [], 200
        super().__init__()

    def handle(self, request):
        self.received.append(
            (request.path, request.headers, request.rfile.read(int(request.headers["content-length"])))
        )
        request.answer(self.status)

    def spans(self):
        batches = (ExportTraceServiceRequest.FromString(body) for *_, body in self.received)
        return [span for batch in batches for span in batch.resource_spans[0].scope_spans[0].spans]


@pytest.fixture
def collector():
    yield (collector := Collector())
    collector.close()


@pytest.fixture
def provider():
    yield (provider := FakeProvider())
    provider.close()


def attributes(owner):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in owner.attributes}


def ended(tracer, traceparent=b"", **fields):
    record = RequestRecord("id", NOW, "/v1/completions", 0, **fields)
    tracer.begin(record, traceparent)
    return record


def test_a_request_continues_its_clients_trace(paths, collector, provider, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "Authorization=Basic%20abc==, x-team=a")
    models = [model(aliases="old", min_replicas=1), {"name": "theirs", "providers": [{"url": provider.url}]}]
    with Standalone(paths, [gpu("gpu-0")], models=models, gateway={"otlp_endpoint": collector.url}) as server:
        tenant = server.tenant()
        tenant.http.headers["traceparent"] = f"00-{'1' * 32}-{PARENT}-00"
        tenant.chat("m").raise_for_status()
        tenant.http.headers["traceparent"] = f"00-{TRACE}-{PARENT}-01"
        usage = tenant.chat("old", messages=SECRET, user="ann", tags=["eval"]).json()["usage"]
        del tenant.http.headers["traceparent"]
        provider.status, provider.events = 400, {"error": {"message": "xyzzy-plugh is bad"}}
        tenant.chat("theirs", messages=SECRET)
        spans = until(lambda: len(found := collector.spans()) >= 4 and found)
        records = tenant.http.get("/api/v1/requests").json()["data"]

    served, attempt, refused, _ = spans
    assert [record["trace_id"] for record in records] == [refused.trace_id.hex(), TRACE, None]
    assert (served.name, served.trace_id.hex(), served.parent_span_id.hex()) == ("chat m", TRACE, PARENT)
    assert (attempt.parent_span_id, attributes(attempt)["slotbook.replica"]) == (served.span_id, "m@gpu-0")
    assert served.start_time_unix_nano < attempt.start_time_unix_nano < attempt.end_time_unix_nano
    assert attempt.end_time_unix_nano < served.end_time_unix_nano
    expected = {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "old",
        "gen_ai.response.model": "m",
        "gen_ai.usage.input_tokens": usage["prompt_tokens"],
        "gen_ai.usage.output_tokens": 3,
        "gen_ai.response.time_to_first_chunk": records[1]["first_token_s"],
        "user.id": "ann",
    }
    assert expected.items() <= attributes(served).items()
    conventions = [name for name in vars(gen_ai_attributes).values() if isinstance(name, str)]
    assert all(name in conventions for name in attributes(served) if name.startswith("gen_ai"))
    assert (served.status.code, refused.status.code, refused.parent_span_id) == (0, 2, b"")
    assert attributes(refused)["error.type"] == "invalid_request"
    path, headers, _ = collector.received[0]
    assert (path, headers["authorization"]) == ("/v1/traces", "Basic abc==")
    assert not any(b"xyzzy" in body for *_, body in collector.received)
    assert "traceparent" not in provider.received[0][0]


async def test_a_server_in_the_cluster_is_given_the_requests_span_through_any_gateway(nodes, collector, provider):
    own = {"name": "m", "providers": [{"url": provider.url, "in_cluster": True}]}
    async with nodes(own, gateway={"otlp_endpoint": collector.url}) as n:
        (await n.chat("one", await n.key("acme"))).raise_for_status()
        span, *_ = await eventually(collector.spans)
    assert provider.received[0][0]["traceparent"] == f"00-{span.trace_id.hex()}-{span.span_id.hex()}-01"


def test_requests_go_on_beside_a_collector_that_hangs(paths):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        gateway = {"otlp_endpoint": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        with Standalone(paths, [gpu("gpu-0")], models=[model(min_replicas=1)], gateway=gateway) as server:
            (tenant := server.tenant()).chat("m").raise_for_status()
            with silent.accept()[0]:
                tenant.chat("m").raise_for_status()
                assert len(tenant.http.get("/api/v1/requests").json()["data"]) == 2
            silent.close()


async def test_a_failing_collector_is_reported_once_and_a_flood_of_refusals_is_thinned(collector, caplog):
    (tracer := Tracer("node")).configure(GatewayConfig(otlp_endpoint=f"{collector.url}/v1/traces/"))
    collector.status = 503
    for _ in range(2):
        tracer.add(ended(tracer, input_tokens=1) for _ in range(600))
        await tracer.send()
    assert (len(collector.received), caplog.text.count("HTTP 503")) == (2, 1)
    collector.received, collector.status = [], 200
    tracer.add([*(ended(tracer, key="flood") for _ in range(1000)), ended(tracer, key="quiet")])
    await tracer.send()
    assert [attributes(span)["slotbook.key"] for span in collector.spans()] == ["flood"] * 100 + ["quiet"]


@pytest.mark.parametrize("bad", ["", "x", f"ff-{TRACE}-{PARENT}-01", f"00-{'0' * 32}-{PARENT}-01", f"00-{TRACE}-01"])
def test_a_bad_traceparent_begins_a_new_trace(bad):
    record = ended(Tracer("node"), bad.encode())
    assert (int(record.trace_id, 16) not in (0, int(TRACE, 16)), record._parent_span_id) == (True, "")


def test_tracing_is_off_until_an_endpoint_is_set(monkeypatch):
    def url(**config):
        (tracer := Tracer("node")).configure(GatewayConfig(**config))
        return tracer.url

    assert url() is None
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://a:4318/")
    assert url() == "http://a:4318/v1/traces"
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "http://b/spans")
    assert (url(), url(otlp_endpoint="http://c")) == ("http://b/spans", "http://c/v1/traces")
