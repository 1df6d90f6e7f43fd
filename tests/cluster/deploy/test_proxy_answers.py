"""What Serve's two proxies answer when no gateway does. Both are the real ones, without Ray."""

import asyncio
import json
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from cluster.common.errors import Unavailable
from cluster.deploy import ray_internals
from cluster.deploy.proxy_answers import NO_GATEWAY
from serve_app.api.proxied_errors import replace_serves_errors
from serve_app.common.errors import error_body
from tests.support.local_http import LocalHttp, free_port
from tests.support.waiting import until

with warnings.catch_warnings(action="ignore"):  # Serve's own use of pydantic is deprecated.
    from ray.exceptions import ActorDiedError
    from ray.serve._private import haproxy, http_util, proxy
    from ray.serve._private.common import DeploymentID
    from ray.serve.config import HTTPOptions
    from ray.serve.exceptions import DeploymentUnavailableError

needs_haproxy = pytest.mark.skipif(sys.platform != "linux", reason="Ray has HAProxy only on Linux")


def is_no_gateway(answer):
    head = answer.status_code, answer.headers.get("content-type"), answer.headers.get("retry-after")
    return head == (503, "application/json", "1") and answer.text == NO_GATEWAY


def test_the_error_has_the_form_of_a_gateways_own():
    error = json.loads(NO_GATEWAY)["error"]
    assert {"error": error} == error_body(Unavailable(error["code"], error["message"]))


class Replica(LocalHttp):
    """Answers with the status and the type that end the path, or hangs up or hangs."""

    def handle(self, request):
        match request.path.split("/")[-2:]:
            case [_, "healthz"]:
                request.answer(200)
            case [_, "hang"]:
                time.sleep(2)
            case [status, "json" | "text" as kind]:
                request.answer(
                    int(status), b"{}", content_type={"json": "application/json", "text": "text/plain"}[kind]
                )


@contextmanager
def running_haproxy(monkeypatch, *backends):
    monkeypatch.setattr(haproxy, "HAPROXY_CONFIG_TEMPLATE", ray_internals.haproxy_template())
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        files = {name: f"{folder}/{name}" for name in ("socket_path", "exporter_socket_path", "log_target")}
        config = haproxy.HAProxyConfig(
            http_options=HTTPOptions(host="127.0.0.1", port=(port := free_port())),
            metrics_auth_required=True,  # Without it, HAProxy listens on every interface.
            metrics_enabled=False,
            enable_hap_optimization=False,
            maxconn=50,
            timeout_server_s=1,
            retries=0,
            **files,
        )
        file = Path(folder, "haproxy.cfg")
        haproxy.HAProxyApi(config, {one.name: one for one in backends}, str(file))._generate_config_file_internal()
        with (
            subprocess.Popen([haproxy.get_haproxy_binary(), "-db", "-f", file]) as process,
            httpx.Client(base_url=f"http://127.0.0.1:{port}", headers={"connection": "close"}, trust_env=False) as http,
        ):

            def is_listening():
                assert process.poll() is None
                with suppress(httpx.ConnectError):
                    return http.get("/-/routes")

            try:
                until(is_listening)
                yield http
            finally:
                process.kill()


def backend(application, prefix, replica):
    servers = [haproxy.ServerConfig("replica", "127.0.0.1", replica.port)]
    return haproxy.BackendConfig(f"http-{application}", prefix, servers=servers, app_name=application)


@needs_haproxy
def test_a_haproxy_that_knows_no_routes_yet_has_clients_of_the_api_try_again(monkeypatch):
    with running_haproxy(monkeypatch) as http:
        assert all(is_no_gateway(http.post(path)) for path in ("/v1/messages", "/v2/rerank", "/api/v1/bookings"))
        assert http.get("/theirs").status_code == 404


@needs_haproxy
def test_haproxy_answers_for_a_gateway_that_does_not_and_for_no_other_application(monkeypatch):
    replica = Replica()
    backends = backend(ray_internals.APPLICATION, "/", replica), backend("theirs", "/v1/theirs", replica)
    with running_haproxy(monkeypatch, *backends) as http:
        for status in (200, 404, 500, 502, 503, 504):
            assert ((answer := http.post(f"/v1/{status}/json")).status_code, answer.text) == (status, "{}")
            assert ((answer := http.post(f"/v1/theirs/{status}/text")).status_code, answer.text) == (status, "{}")
        for ending in ("404/text", "500/text", "503/text", "die", "hang"):
            assert is_no_gateway(http.post(f"/v1/{ending}")), ending
        assert http.post("/v1/theirs/die").text == "Internal Server Error"
        replica.close()
        assert is_no_gateway(http.post("/v1/200/json"))
        assert http.post("/v1/theirs/200/json").status_code == 500


async def through_serves_proxy(monkeypatch, path, prefix, *outcomes):
    """The application at `prefix`, if there is one, sends these messages or raises these errors."""

    class Replies:
        def __init__(self, *_, **__):
            self.stop_checking_for_disconnect = lambda: None

        async def __aiter__(self):
            for outcome in outcomes:
                if isinstance(outcome, Exception):
                    raise outcome
                yield outcome

    handle = SimpleNamespace(deployment_id=DeploymentID("d", "a"), remote=lambda _: None)
    handle.options = lambda **_: handle
    router = SimpleNamespace(
        match_route=lambda _: prefix and (prefix, handle, False), match_route_pattern=lambda *_: ""
    )
    monkeypatch.setattr(proxy, "ProxyResponseGenerator", Replies)
    serves = http_util._apply_middlewares(proxy.HTTPProxy("node", "127.0.0.1", True, router, "proxy"), [])
    transport = httpx.ASGITransport(replace_serves_errors(serves))
    async with httpx.AsyncClient(transport=transport, base_url="http://proxy") as http:
        return await asyncio.create_task(http.post(path))  # Serve sets variables of the task's context.


@pytest.mark.parametrize(
    ("prefix", "error"), [(None, None), ("/", ActorDiedError()), ("/", DeploymentUnavailableError(DeploymentID("d")))]
)
async def test_serves_own_proxy_answers_for_a_gateway_that_does_not(monkeypatch, prefix, error):
    assert is_no_gateway(await through_serves_proxy(monkeypatch, "/v1/chat/completions", prefix, error))


@pytest.mark.parametrize(("prefix", "body"), [("/", {"error": {}}), ("/v1/theirs", "Not here")])
async def test_serves_own_proxy_leaves_an_applications_answer_alone(monkeypatch, prefix, body):
    messages = http_util.convert_object_to_asgi_messages(body, 404)
    answer = await through_serves_proxy(monkeypatch, "/v1/theirs/x", prefix, messages)
    assert (answer.status_code, answer.content) == (404, messages[1]["body"])
    assert (await through_serves_proxy(monkeypatch, "/unknown", None)).status_code == 404
