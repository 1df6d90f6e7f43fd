"""The tests in this folder share a browser and a server. Each has its own tenant, and its bookings are cancelled.

Playwright keeps an event loop running in this thread, so it must not outlast the package.
"""

import pytest
from playwright.sync_api import expect, sync_playwright

from cluster.common.paths import Paths
from tests.console.browser import HOST, Console, launch
from tests.console.fleet import Fleet
from tests.support.builders import gpu, model
from tests.support.fake_provider import FakeProvider
from tests.support.local_http import free_port
from tests.support.oidc_provider import register, running_provider
from tests.support.standalone import OPERATOR_KEY
from tests.support.waiting import PATIENCE_S, until

DEVICES = [gpu("gpu-a", "head", type="Big"), gpu("gpu-b", "spare", type="Small")]
PRICES = {"input_mtok": "1000", "output_mtok": "2000", "seat_tok_s_hour": "0.01"}
GRANTS = [{"groups": "platform", "role": "operator"}, {"groups": "search", "tenant": "search"}]


@pytest.fixture(scope="package")
def browser():
    expect.set_options(timeout=1000 * PATIENCE_S)
    with sync_playwright() as playwright, launch(playwright) as browser:
        yield browser


@pytest.fixture(scope="package")
def provider():
    provider = FakeProvider()
    yield provider
    provider.close()


@pytest.fixture(scope="package")
def shared(tmp_path_factory, provider):
    folder, port = tmp_path_factory.mktemp("console"), free_port()
    origin = f"http://{HOST}:{port}"
    with running_provider() as issuer:
        client = register(issuer, origin, token_endpoint_auth_method="none")
        server = Fleet(
            Paths(folder, folder / "cache"),
            DEVICES,
            prices={"gpu_hour": {"Big": "4", "Small": "1"}},
            models=[
                model("chat", args=["--step-ms", "2"], prices=PRICES),
                {"name": "theirs", "providers": [{"url": provider.url}], "prices": PRICES},
            ],
            capacity={"gpus_at_once": 1000},
            gateway={"public_url": origin},
            oidc={"issuer": issuer, "client_id": client["client_id"], "grants": GRANTS},
        )
        server.port = port
        with server:
            until(lambda: any(engine["profile"] for engine in server.engines("chat")))
            yield server


@pytest.fixture
def server(shared):
    yield shared
    for booking in shared.api.get("/api/v1/bookings", params={"live": True}).json()["data"]:
        shared.api.delete(f"/api/v1/bookings/{booking['id']}").raise_for_status()


@pytest.fixture
def tenant(server):
    return server.tenant(credit="100")


@pytest.fixture
def visit(browser):
    """No test passes with an error in the browser's console, a violation of the policy, or a call to another host."""
    opened = []

    def visit(server, **options):
        opened.append(Console(browser, server, **options))
        return opened[-1]

    yield visit
    for console in opened:
        console.context.close()
    assert [fault for console in opened for fault in console.faults] == []


@pytest.fixture
def console(visit, server):
    return visit(server)


@pytest.fixture
def operator(visit, server):
    return lambda at: visit(server).sign_in(OPERATOR_KEY, at)
