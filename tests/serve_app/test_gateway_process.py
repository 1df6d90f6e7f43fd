import socket
from types import SimpleNamespace

import httpx
from starlette.responses import PlainTextResponse

from serve_app.api.listener import Listener
from serve_app.gateway_process import _with_health_checks


async def test_a_sibling_answers_haproxys_checks_until_it_stops_and_leaves_other_paths_to_the_api():
    gateway = SimpleNamespace(is_stopping=lambda: False, fault=None)
    listener = Listener(_with_health_checks(PlainTextResponse(status_code=202), gateway))
    listener.listen(port := socket.create_server(("127.0.0.1", 0)))
    async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port.getsockname()[1]}", trust_env=False) as http:
        assert [(await http.get(path)).status_code for path in ("/-/healthz", "/v1/models")] == [200, 202]
        gateway.is_stopping = lambda: True
        assert [(await http.get(path)).status_code for path in ("/-/healthz", "/v1/models")] == [503, 202]
    listener.stop()
