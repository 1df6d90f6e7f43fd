"""Real TLS, a real proxy and a real gateway, on loopback."""

import asyncio
import socket
import subprocess
from contextlib import suppress
from dataclasses import replace

import pytest

from cluster.common.errors import Unauthenticated, Unavailable
from cluster.common.paths import Paths
from cluster.config.schema import CacheConfig
from cluster.devices.node import find_devices
from cluster.host import dialling
from cluster.host.agent import HostAgent
from cluster.host.dialling import WrongEndpoint, stay_joined
from cluster.protocol.host_offer import HostOffer
from cluster.protocol.hosts import HostToken
from tests.support.builders import gpu
from tests.support.joined import Joined, add_host
from tests.support.local_http import LocalHttp, free_port
from tests.support.standalone import Standalone
from tests.support.waiting import eventually, until


def listens(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("cluster"), free_port()
    (folder / "state").mkdir()
    paths = Paths(folder / "state", folder / "cache")
    with Standalone(paths, [gpu("own")], tls={"host": "127.0.0.1", "port": port}) as server:
        server.tls_port, server.token = port, HostToken.parse(add_host(server))
        until(lambda: listens(port))
        yield server


@pytest.fixture
def proxy(tmp_path, server, monkeypatch):
    for name in ("HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.lower(), raising=False)
    port, config = free_port(), tmp_path / "tinyproxy.conf"
    config.write_text(f"Port {port}\nListen 127.0.0.1\nConnectPort {server.tls_port}\nBasicAuth owner open-sesame\n")
    with subprocess.Popen(["tinyproxy", "-d", "-c", config], stdout=subprocess.DEVNULL) as process:
        until(lambda: listens(port))
        yield f"127.0.0.1:{port}"
        process.kill()


async def dial(url, token, paths):
    """Returns once the host is admitted, and raises the first reason why it is not."""

    def on_cut(error):
        raise error

    agent = HostAgent(find_devices("home", 1), HostOffer(), paths, CacheConfig())
    joined = asyncio.create_task(stay_joined(url, token, "machine", agent, on_cut))
    await eventually(lambda: joined.done() or agent.news)
    joined.cancel()
    with suppress(asyncio.CancelledError):
        await joined


async def test_the_cluster_is_known_by_the_certificate_in_the_token_and_no_other(server, paths):
    url = f"https://127.0.0.1:{server.tls_port}"
    await dial(url, server.token, paths)
    for certificate in ("0" * 64, None):
        with pytest.raises(WrongEndpoint, match="the token was not sent"):
            await dial(url, replace(server.token, certificate=certificate), paths)
    with pytest.raises(Unauthenticated):
        await dial(url, replace(server.token, secret="0" * 48), paths)
    with pytest.raises(WrongEndpoint, match="does not speak TLS"):
        await dial(f"https://127.0.0.1:{server.port}", server.token, paths)
    with pytest.raises(Unavailable, match=r"does not answer: Connection refused\.$"):
        await dial(f"https://127.0.0.1:{free_port()}", server.token, paths)


def test_a_certificate_that_the_system_trusts_needs_none_in_the_token(server, tmp_path):
    (authorities := tmp_path / "authorities.pem").write_text(server.api.get("/api/v1/tls").json()["certificate"])
    token = replace(HostToken.parse(add_host(server, "lab")), certificate=None)
    with Joined(tmp_path / "host", SSL_CERT_FILE=str(authorities)) as host:
        host.join(f"https://127.0.0.1:{server.tls_port}", "--simulate", "1", token=str(token)).until_said("Joined")


@pytest.mark.parametrize("variable", ["HTTPS_PROXY", "http_proxy"])
async def test_it_dials_through_a_proxy_that_wants_a_password(server, paths, proxy, monkeypatch, variable):
    url = f"https://127.1:{server.tls_port}"  # Only the proxy takes this for loopback.
    monkeypatch.setenv(variable, f"http://owner:open%2Dsesame@{proxy}")
    await dial(url, server.token, paths)
    with pytest.raises(WrongEndpoint, match="the token was not sent"):
        await dial(url, replace(server.token, certificate="0" * 64), paths)
    for wrong in (f"http://owner:mistyped@{proxy}", f"owner:mistyped@127.0.0.1:{free_port()}", "socks5://mistyped@["):
        monkeypatch.setenv(variable, wrong)
        with pytest.raises((Unavailable, WrongEndpoint), match="proxy") as refused:
            await dial(url, server.token, paths)
        assert "mistyped" not in str(refused.value)


async def test_no_redirect_is_followed(server, paths):
    class Redirecting(LocalHttp):
        def handle(self, request):
            asked.append(request.path)
            request.answer(307, location="/elsewhere")

    asked, redirecting = [], Redirecting()
    with pytest.raises(WrongEndpoint, match="redirects"):
        await dial(redirecting.url, server.token, paths)
    redirecting.close()
    assert asked == ["/api/v1/tunnel"]


async def test_the_pauses_between_dials_grow_to_a_bound_and_differ(monkeypatch):
    async def pause(seconds):
        pauses.append(seconds)
        if len(pauses) == 200:
            raise EOFError

    async def refused(*arguments):
        raise Unavailable("tunnel_closed", "No.")

    pauses = []
    monkeypatch.setattr(dialling, "_dial", refused)
    monkeypatch.setattr(dialling, "sleep", pause)
    monkeypatch.setattr(dialling, "monotonic", lambda: sum(pauses))
    with pytest.raises(EOFError):
        await stay_joined("", None, "", None, lambda error: None)
    assert max(pauses[:8]) <= 1 < min(pauses[150:]) and max(pauses) <= 15
    assert len(set(pauses)) == 200
