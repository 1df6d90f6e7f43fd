"""No request generated from /openapi.json, valid or not, gets a 500 or an answer that the schema lacks."""

import json
import os
import re
import socket
import subprocess
import sys
from base64 import b64encode
from collections import Counter
from datetime import timedelta
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import schemathesis

from cluster.common.clock import utc_now
from serve_app.api.registry import RUN_PATHS
from tests.support.batch_files import request_line, submit
from tests.support.builders import gpu, model
from tests.support.server import HI
from tests.support.standalone import Standalone

EXAMPLES = int(os.environ.get("SLOTBOOK_TEST_REQUESTS", 0))
"""For each route, in a long run, which also tries every boundary and chains of requests."""
SEED = os.environ.get("SLOTBOOK_TEST_SEED", "1")

CHECKS = (
    *("not_a_server_error", "status_code_conformance", "content_type_conformance"),
    *("response_headers_conformance", "response_schema_conformance"),
)
# 503 is how Slotbook says that a model is drained or booked, and the generated requests do both.
SETTINGS = '[checks.not_a_server_error]\nexpected-statuses = ["2xx", "3xx", "4xx", "503"]\n'
FAST = ("--step-ms", "0", "--sequence-ms", "0")


@pytest.fixture
def loopback_only(monkeypatch):
    """The server is in this process. Should it try to reach out after all, it is stopped, and the test fails."""
    tried = []

    def guarded(call, host_of):
        def guard(*arguments, **named):
            if (host := host_of(*arguments)) not in (None, "127.0.0.1"):
                tried.append(host)
                raise PermissionError(host)
            return call(*arguments, **named)

        return guard

    connect = guarded(socket.socket.connect, lambda _, address: address[0] if isinstance(address, tuple) else None)
    monkeypatch.setattr(socket.socket, "connect", connect)
    monkeypatch.setattr(socket, "getaddrinfo", guarded(socket.getaddrinfo, lambda host, *_: host))
    yield
    assert tried == []


@pytest.fixture
def server(paths, loopback_only):
    """Its models have no source to pull, no media_hosts are allowed, and there is no identity provider."""
    models = [model("m", args=FAST, context=64), model("e", task="embed", min_replicas=0)]
    models.append(model("r", task="rerank", min_replicas=0))
    with Standalone(paths, [gpu(f"gpu-{letter}") for letter in "abc"], models=models) as server:
        yield server


def known_values(server, tenant):
    """Returns values that exist, by field name or by the path before a parameter. Random ones are only refused."""

    def post(path, **body):
        return server.api.post(f"/api/v1/{path}", json=body).raise_for_status().json()

    days = [(utc_now() + timedelta(days=number)).isoformat() for number in range(1, 21)]
    booking = post("bookings", model="m", duration="1h", start=days.pop(), tenant=tenant.name)["id"]
    key, block = post(f"tenants/{tenant.name}/keys"), post("maintenance", devices=["gpu-c"], duration="1h")["id"]
    feed = Path(post(f"tenants/{server.tenant().name}/feed")["url"]).stem
    run = tenant.openai.responses.create(model="m", input="Hi", background=True).id
    batch = submit(tenant.openai, request_line("a", max_tokens=2))
    return {
        **{"/files": [batch.input_file_id], "input_file_id": [batch.input_file_id], "/batches": [batch.id]},
        **{"endpoint": [batch.endpoint], "completion_window": ["24h"]},
        **{"model": ["m", "e", "r"], "tenant": [tenant.name], "name": ["search", "vision"], "engine": ["simulated"]},
        **{"duration": ["30m", "2h"], "start": days[:-1], "end": days[-1:], "key": [server.tenant().key]},
        **{"amount": ["2.50"], "devices": [["gpu-b"]], "max_tokens": [2], "n": [1, 2], "messages": [HI]},
        **{"prompt": ["Hi"], "input": ["Hi"], "x-slotbook-timeout": ["2m"], "x-slotbook-replica": [""]},
        **{"stream": [False, True], "background": [False, True], "role": ["reader"], "min_replicas": [0]},
        **{"/bookings": [booking], "/keys": [key["id"]], "/maintenance": [block], "/responses": [run]},
        **{"/tenants": [tenant.name], "/models": ["m", "e"], "/devices": ["gpu-a"], "/nodes": ["node"]},
        **{"/feeds": [feed], "query": ["Hi"], "documents": [["Hi", {"text": "Ho"}]]},
        **{"member": [tenant.name], "file": [b64encode(b"Login\nstudent001").decode()]},
    }


def steer(schema, known):
    """Puts the known values into the schema that requests, invalid ones too, are generated from."""

    def chosen(name, original):
        return {"enum": known[name]} if name in known else original

    for path, operation in ((path, op) for path, operations in schema["paths"].items() for op in operations.values()):
        for parameter in operation.get("parameters", ()):
            name = "/" + path.partition("/{")[0].split("/")[-1] if parameter["in"] == "path" else parameter["name"]
            parameter["schema"] = chosen(name, parameter["schema"])
        body = operation.get("requestBody", {}).get("content", {}).get("application/json", {"schema": {}})
        if fields := schema["components"]["schemas"].get(body["schema"].get("$ref", "").split("/")[-1]):
            every = {name: chosen(name, field) for name, field in fields["properties"].items()}
            plain = {name: field for name, field in every.items() if name in known}
            only_known = {"properties": plain, "required": list(plain), "additionalProperties": False}
            body["schema"] = {"anyOf": [fields | only_known, fields | {"properties": every}]}


def generate(server, key, folder, *filters):
    """Runs schemathesis, and returns the method, path and status of each request."""
    command = [
        *(Path(sys.executable).with_name("schemathesis"), "run", "openapi.json", "--url", server.url, *filters),
        *("--header", f"Authorization: Bearer {key}", "--checks", ",".join(CHECKS), "--max-redirects", "0"),
        *("--phases", "coverage,fuzzing,stateful" if EXAMPLES else "fuzzing", "--max-examples", str(EXAMPLES or 6)),
        *("--seed", SEED, "--generation-database", "none", "--suppress-health-check", "all", "--no-shrink"),
        *("--generation-with-security-parameters", "false", "--request-timeout", "120", "--no-color"),
        *("--report-har-path", "sent.har", "--output-sanitize", "false"),
    ]
    done = subprocess.run(command, cwd=folder, env=server.env(), capture_output=True, text=True)
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    entries = json.loads((folder / "sent.har").read_text())["log"]["entries"]
    return [(e["request"]["method"], urlsplit(e["request"]["url"]).path, e["response"]["status"]) for e in entries]


def never_served(schema, sent):
    served = {f"{method} {path}" for method, path, status in sent if 0 < status < 400}
    names = (f"{method.upper()} {path}" for path, operations in schema["paths"].items() for method in operations)
    return {name for name in names if not any(re.fullmatch(re.sub(r"{\w+}", "[^/]+", name), one) for one in served)}


@pytest.mark.parametrize("is_steered", [True, False] if EXAMPLES else [True])
def test_generated_requests_get_only_the_answers_in_the_schema(server, tmp_path, is_steered):
    tenant = server.tenant(credit="1000")
    schema = server.api.get("/openapi.json").json()
    assert schema["paths"].keys() >= RUN_PATHS.keys()
    keys = schema["components"]["schemas"]["ModelConfig"]["properties"]
    for name in ("source", "providers", "adapters", "engine_args", "engine_env"):  # It would fetch, reach or run them.
        del keys[name]
    change = schema["paths"]["/api/v1/models/{name}"]["patch"]["requestBody"]["content"]["application/json"]
    change["schema"] |= {"properties": keys, "additionalProperties": False}
    if is_steered:
        steer(schema, known_values(server, tenant))
    (tmp_path / "openapi.json").write_text(json.dumps(schema))
    (tmp_path / "schemathesis.toml").write_text(SETTINGS)

    # It uses the ids that it sees in answers, so it would revoke its own key. The local key has none.
    its_routes = [] if EXAMPLES else ["--include-path-regex", "^/v[12]/|bookings|quotes|waitlist|keys"]
    sent = generate(server, tenant.key, tmp_path, *its_routes, "--exclude-name", "DELETE /api/v1/keys/{id}")
    # An archived tenant would have every later request refused.
    sent += generate(server, server.local_key, tmp_path, "--exclude-path-regex", "^/v[12]/|archive$")
    print(len(sent), "requests:", sorted(Counter(status for *_, status in sent).items()))
    print("Only refused:", sorted(never_served(schema, sent)))
    assert {status for *_, status in sent} >= {200, 201, 400}


def test_requests_that_are_seldom_generated_validly_get_the_answers_in_the_schema(server):
    def post(path, body, key, **parameters):
        case = schema[path]["POST"].Case(body=body, path_parameters=parameters, media_type="application/json")
        answer = server.http(key).post(case.formatted_path, json=body).raise_for_status()
        assert str(answer.status_code) in raw["paths"][path]["post"]["responses"]
        case.operation.validate_response(answer, case=case)
        return answer

    tenant, raw = server.tenant(), server.api.get("/openapi.json").json()
    schema = schemathesis.openapi.from_dict(raw)
    for path in RUN_PATHS:
        example = raw["paths"][path]["post"]["requestBody"]["content"]["application/json"]["example"]
        example = example | {"model": {"smol": "m", "minilm": "e", "reranker": "r"}[example["model"]]}
        for more in ({}, {"stream": True, "stream_options": {"include_usage": True}}):
            post(path, example | more, tenant.key)
    wish = {"model": "m", "duration": "1h", "start": (utc_now() + timedelta(days=1)).isoformat()}
    for body in (wish | {"repeat": {"timezone": "UTC", "count": 2}}, wish):
        post("/api/v1/quotes", body, tenant.key)
        booking = post("/api/v1/bookings", body, tenant.key).json()
        post("/api/v1/bookings/{id}/extend", {"duration": "1h"}, tenant.key, id=booking["id"])
        tenant.cancel(booking)
    for dry_run in (True, False):
        post("/api/v1/maintenance", {"devices": ["gpu-c"], "duration": "1h", "dry_run": dry_run}, server.local_key)
    post("/api/v1/models", {"name": "new", "engine": "simulated", "min_replicas": 0}, server.local_key)
