"""`slotbook up --tls-port` serves beside plain HTTP."""

import ssl

import httpx

from tests.support.server import HI


def test_the_greeting_names_the_url_at_which_a_client_that_trusts_the_certificate_streams(server, tenant):
    url = server.api.get("/api/v1/tls").json()["url"]
    assert f"Over TLS        {url} (clients must trust" in server.output
    trusting = ssl.create_default_context(cadata=server.cli("certificate"))
    with httpx.Client(headers=tenant.http.headers, verify=trusting, trust_env=False, timeout=60) as client:
        body = {"model": "sim", "messages": HI, "max_tokens": 20, "stream": True}
        answer = client.post(f"{url}/v1/chat/completions", json=body)
    assert answer.text.endswith("data: [DONE]\n\n")
    assert answer.headers["x-request-id"]
