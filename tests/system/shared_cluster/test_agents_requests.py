"""What agents and browsers send gets through Serve's proxy as it is."""

import gzip
import json

import anthropic
import httpx

from tests.support.server import HI


def test_anthropics_client_streams_with_its_own_header_for_the_key(server, tenant):
    client = anthropic.Anthropic(base_url=server.url, api_key=tenant.key, max_retries=0)
    with client, client.messages.stream(model="sim", max_tokens=5, messages=HI) as stream:
        message = stream.get_final_message()
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 5)


def test_a_compressed_body_is_limited_by_what_it_expands_to(tenant):
    def status(words):
        body = {"model": "sim", "max_tokens": 1, "messages": [{"role": "user", "content": "a " * words}]}
        content, headers = gzip.compress(json.dumps(body).encode()), {"content-encoding": "gzip"}
        return tenant.http.post("/v1/chat/completions", content=content, headers=headers).status_code

    assert (status(10), status(100_000)) == (200, 413)


def test_a_page_of_another_origin_may_send_a_key_but_no_cookie(server):
    asking = {"origin": "https://app.example", "access-control-request-method": "POST"}
    headers = httpx.options(f"{server.url}/v1/messages", headers=asking).raise_for_status().headers
    assert (headers["access-control-allow-origin"], "access-control-allow-credentials" in headers) == ("*", False)
