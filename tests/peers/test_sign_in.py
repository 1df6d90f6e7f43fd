"""Sign-ins with a key, through real gateways."""

import httpx

from tests.support.builders import model
from tests.support.server import HI

PATH = "/api/v1/sign-in"
OWN_PAGE = {"x-slotbook-console": "1"}
CHAT = {"model": "m", "messages": HI, "max_tokens": 2}


def browser(nodes, node="head", **keywords):
    return httpx.AsyncClient(base_url=nodes.urls[node], trust_env=False, timeout=30, **keywords)


def code(answer):
    return answer.status_code, answer.json()["error"]["code"]


async def test_a_sign_in_acts_as_its_key_on_every_gateway_until_it_is_ended(nodes):
    async with nodes(model("m")) as n, browser(n) as b:
        key = await n.key("search", name="laptop")
        assert (await b.get(PATH)).json() == {"oidc": False, "caller": None}
        assert code(await b.post(PATH, json={"key": "wrong"})) == (401, "invalid_api_key")
        assert (await b.get("/console")).status_code == 200

        answer = await b.post(PATH, json={"key": f" {key}\n"})
        (listed,) = (await b.get("/api/v1/keys")).json()["data"]
        assert answer.json()["caller"] == {"role": "tenant", "tenant": "search", "key": listed["id"], "name": "laptop"}
        cookie, *attributes = answer.headers["set-cookie"].split("; ")
        assert set(attributes) == {"HttpOnly", "Max-Age=43200", "Path=/", "SameSite=strict"}
        assert key not in cookie
        for url in n.urls.values():
            assert (await b.post(f"{url}/v1/chat/completions", json=CHAT, headers=OWN_PAGE)).status_code == 200
        usage = await b.get("/api/v1/usage", params={"key": listed["id"]})
        assert (usage.json()["requests"], usage.headers["cache-control"]) == (3, "no-store")
        assert code(await b.get("/api/v1/tenants")) == (403, "operator_key_required")
        assert (await b.get("/api/v1/tenants", headers={"authorization": "Bearer operator"})).status_code == 200
        assert (await b.get("/api/v1/keys", auth=("a proxy's", "password"))).status_code == 200

        assert (await b.delete(PATH, headers=OWN_PAGE)).json()["caller"] is None
        assert not b.cookies
        for url in n.urls.values():
            assert code(await b.get(f"{url}/api/v1/keys", headers={"cookie": cookie})) == (401, "signed_out")

        await b.post(PATH, json={"key": key})
        await n.call("head", "DELETE", f"/api/v1/keys/{listed['id']}")
        for url in n.urls.values():
            assert code(await b.get(f"{url}/api/v1/keys")) == (401, "signed_out")
        assert (await b.get(PATH)).json()["caller"] is None
