"""Requests generated from /openapi.json, valid and not: none gives a 500, or an answer that the schema lacks."""

import json
import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest

from cluster.clock import utc_now
from serve_app.app import RUN_PATHS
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
def server(paths):
    models = [model("m", args=FAST, context=64), model("e", task="embed", min_replicas=0)]
    with Standalone(paths, [gpu(f"gpu-{letter}") for letter in "abc"], models=models) as server:
        yield server


def known_values(server, tenant):
    """By a field's name, or by the part of the path before a parameter. Random ones would find only refusals."""
    start = (utc_now() + timedelta(days=1)).isoformat()
    booking = tenant.ask_to_book("m", start=start).raise_for_status().json()["id"]
    key = server.api.post(f"/api/v1/tenants/{tenant.name}/keys", json={}).raise_for_status().json()["id"]
    block = server.api.post("/api/v1/maintenance", json={"devices": ["gpu-c"], "duration": "1h"}).json()["id"]
    run = tenant.openai.responses.create(model="m", input="Hi", background=True).id
    return {
        **{"model": ["m", "e"], "tenant": [tenant.name], "name": ["search", "vision"], "timezone": ["Europe/Berlin"]},
        **{"duration": ["30m", "2h"], "start": [start], "end": [(utc_now() + timedelta(days=2)).isoformat()]},
        **{"amount": ["2.50"], "devices": [["gpu-b"]], "max_tokens": [2], "n": [1, 2], "messages": [HI]},
        **{"prompt": ["Hi"], "input": ["Hi"], "x-slotbook-timeout": ["2m"], "x-slotbook-replica": [""]},
        **{"/bookings": [booking], "/keys": [key], "/maintenance": [block], "/responses": [run], "/nodes": ["node"]},
        **{"/tenants": [tenant.name], "/models": ["m", "e"], "/devices": ["gpu-a"]},
    }


def steered(schema, known):
    """Only what is sent changes. Invalid requests are still made from it."""

    def chosen(name, original):
        return {"enum": known[name]} if name in known else original

    for path, operation in ((path, op) for path, operations in schema["paths"].items() for op in operations.values()):
        for parameter in operation.get("parameters", ()):
            name = "/" + path.partition("/{")[0].split("/")[-1] if parameter["in"] == "path" else parameter["name"]
            parameter["schema"] = chosen(name, parameter["schema"])
        body = operation.get("requestBody", {}).get("content", {}).get("application/json", {"schema": {}})
        if fields := schema["components"]["schemas"].get(body["schema"].get("$ref", "").split("/")[-1]):
            body["schema"] = fields | {"properties": {n: chosen(n, s) for n, s in fields["properties"].items()}}
    return schema


def generate(server, key, schema, folder, *filters):
    (folder / "openapi.json").write_text(json.dumps(schema))
    (folder / "schemathesis.toml").write_text(SETTINGS)
    command = [
        *(Path(sys.executable).with_name("schemathesis"), "run", "openapi.json", "--url", server.url, *filters),
        *("--header", f"Authorization: Bearer {key}", "--checks", ",".join(CHECKS), "--max-redirects", "0"),
        *("--phases", "coverage,fuzzing,stateful" if EXAMPLES else "fuzzing", "--max-examples", str(EXAMPLES or 6)),
        *("--seed", SEED, "--generation-database", "none", "--suppress-health-check", "all", "--no-shrink"),
        *("--generation-with-security-parameters", "false", "--request-timeout", "120", "--no-color"),
    ]
    done = subprocess.run(command, cwd=folder, env=server.env(), capture_output=True, text=True)
    print(done.stdout, done.stderr)
    assert done.returncode == 0


@pytest.mark.parametrize("is_steered", [True, False] if EXAMPLES else [True])
def test_generated_requests_get_only_the_answers_in_the_schema(server, tmp_path, is_steered):
    tenant = server.tenant()
    schema = server.api.get("/openapi.json").json()
    assert schema["paths"].keys() >= RUN_PATHS
    schema = steered(schema, known_values(server, tenant) if is_steered else {})
    # A generated source or provider would have the server reach out. These models have no source to pull, no
    # media_hosts are allowed, and there is no identity provider.
    del schema["paths"]["/api/v1/models"]["post"]

    # It uses the ids that it sees in answers, so it would revoke its own key. The local key has none.
    its_routes = [] if EXAMPLES else ["--include-path-regex", "^/v1/|bookings|keys"]
    generate(server, tenant.key, schema, tmp_path, *its_routes, "--exclude-name", "DELETE /api/v1/keys/{id}")
    assert tenant.usage()["requests"] >= 2 * is_steered
    generate(server, server.local_key, schema, tmp_path, "--exclude-path-regex", "^/v1/")
    assert len(server.http(server.local_key).get("/api/v1/tenants").json()["data"]) >= 1 + is_steered
