"""A page on another port of the same host, to which a browser would send the console's cookie."""

import json

from tests.console.browser import HOST
from tests.support.server import HI

_FETCH = """async ([url, options]) => {
  try {
    const answer = await fetch(url, options);
    return [answer.status, answer.headers.get("x-slotbook-tier")];
  } catch {
    return "blocked";
  }
}"""


def test_it_can_use_a_key_and_never_the_sign_in(browser, server, provider, tenant):
    def fetch(path, headers, **options):
        return page.evaluate(_FETCH, [f"http://{HOST}:{server.port}{path}", {"headers": headers, **options}])

    chat = {"method": "POST", "body": json.dumps({"model": "chat", "messages": HI, "max_tokens": 1})}
    as_json, cookie = {"content-type": "application/json"}, {"credentials": "include"}
    with browser.new_context() as context:
        (page := context.new_page()).goto(f"http://{HOST}:{server.port}/healthz")
        assert fetch("/api/v1/sign-in", as_json, method="POST", body=json.dumps({"key": tenant.key}))[0] == 200
        assert fetch("/v1/models", {})[0] == 200
        page.goto(f"http://{HOST}:{provider.port}/v1/models")
        assert fetch("/v1/chat/completions", as_json | {"x-api-key": tenant.key}, **chat) == [200, "spot"]
        assert fetch("/v1/chat/completions", {"authorization": "Bearer wrong"}, **chat) == [401, None]
        assert fetch("/v1/models", {}, **cookie) == "blocked"
        for headers in ({}, {"x-slotbook-console": "1"}):
            assert fetch("/v1/chat/completions", headers, **chat, **cookie) == "blocked"
    assert tenant.usage()["requests"] == 1
