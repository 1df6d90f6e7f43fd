"""These tests cover sign-ins with a key, and the keys that tenants make, through real gateways."""

import asyncio
from datetime import timedelta

from cluster.common.clock import utc_now
from cluster.config.schema import Config
from cluster.control.plane.read_only import ReadOnlyLedger
from cluster.protocol.callers import BootInfo
from tests.support.browser import OWN_PAGE, SIGN_IN, browser, code
from tests.support.builders import model
from tests.support.server import HI
from tests.support.waiting import eventually

JSON = {"content-type": "application/json"}
CHAT = {"model": "m", "messages": HI, "max_tokens": 2}


async def test_a_sign_in_acts_as_its_key_on_every_gateway_until_it_is_ended(nodes):
    async with nodes(model("m")) as n, browser(n.urls["head"]) as b:
        key = await n.key("search", name="laptop")
        assert (await b.get(SIGN_IN)).json() == {"oidc": False, "caller": None}
        assert code(await b.post(SIGN_IN, json={"key": "wrong"})) == (401, "invalid_api_key")
        for body in (rb'{"key": "\ud800"}', b'{"key": ""}', b"[]"):
            assert code(await b.post(SIGN_IN, content=body, headers=JSON)) == (400, "invalid_value")
        for cookie in (b"slotbook_sign_in=\xff", b'=;;slotbook_sign_in="', b"other=1"):
            assert (await b.get("/api/v1/keys", headers={b"cookie": cookie})).status_code == 401
        assert (await b.get("/console")).status_code == 200

        answer = await b.post(SIGN_IN, json={"key": f" {key}\n"})
        (listed,) = (await b.get("/api/v1/keys")).json()["data"]
        who = {"role": "tenant", "tenant": "search", "key": listed["id"], "name": "laptop"}
        who |= {"member": None, "may_book": True, "sees_all": True, "acts_as": who["key"]}
        assert answer.json()["caller"] == who | {"restricted": False, "may_change": True, "may_make_keys": True}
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

        assert (await b.delete(SIGN_IN, headers=OWN_PAGE)).json()["caller"] is None
        assert not b.cookies
        for url in n.urls.values():
            assert code(await b.get(f"{url}/api/v1/keys", headers={"cookie": cookie})) == (401, "signed_out")

        await b.post(SIGN_IN, json={"key": key})
        await n.call("head", "DELETE", f"/api/v1/keys/{listed['id']}")
        for url in n.urls.values():
            assert code(await b.get(f"{url}/api/v1/keys")) == (401, "signed_out")
        assert (await b.get(SIGN_IN)).json()["caller"] is None


async def test_another_sites_page_can_change_nothing(nodes):
    async with nodes() as n, browser(n.urls["head"]) as b:
        for content_type in ({"content-type": "text/plain"}, {"content-type": "application/x-www-form-urlencoded"}, {}):
            answer = await b.post(SIGN_IN, content=b'{"key": "operator"}', headers=content_type)
            assert (answer.status_code, dict(b.cookies)) == (400, {})
        await b.post(SIGN_IN, json={"key": "operator"})
        for headers in ({}, OWN_PAGE | {"sec-fetch-site": "same-site"}):
            for method, path in [("POST", "/api/v1/tenants"), ("POST", "/v1/completions"), ("DELETE", SIGN_IN)]:
                answer = await b.request(method, path, json={"name": "search"}, headers=headers)
                assert code(answer) == (403, "cross_site_request")
        asking = {"origin": "http://127.0.0.1:1", "access-control-request-headers": "x-slotbook-console"}
        for path in ("/api/v1/tenants", SIGN_IN):
            assert "access-control-allow-origin" not in (await b.options(path, headers=asking)).headers
        assert (await b.post("/api/v1/tenants", json={"name": "search"}, headers=OWN_PAGE)).status_code == 201

        for tls in ({"x-forwarded-proto": "https"}, {"origin": "https://slotbook.example.org"}):
            assert "; Secure" in (await b.post(SIGN_IN, json={"key": "operator"}, headers=tls)).headers["set-cookie"]


async def test_a_sign_in_ends_with_its_time_its_keys_time_and_the_next_sign_in(nodes):
    async with nodes() as n, browser(n.urls["head"]) as b:
        key = await n.key("search", expires_at=(utc_now() + timedelta(hours=1)).isoformat())
        first = (await b.post(SIGN_IN, json={"key": "operator"})).headers["set-cookie"].partition(";")[0]
        await b.post(SIGN_IN, json={"key": key})
        assert code(await b.get("/api/v1/keys", headers={"cookie": first})) == (401, "signed_out")
        for hours, expected in [(2, "expired_api_key"), (12, "signed_out")]:
            n.ledger.plane.clock = lambda hours=hours: utc_now() + timedelta(hours=hours)
            await eventually(lambda: abs(n.gateways["head"].clock() - n.ledger.plane.clock()) < timedelta(minutes=1))
            assert code(await b.get("/api/v1/keys")) == (401, expected)


async def test_a_read_only_server_has_sign_ins_of_its_own_that_expire_by_the_real_time(nodes, paths):
    async with nodes() as n:
        key = await n.key("search")
        n.ledger.plane.writer._clock = lambda: utc_now() - timedelta(days=2)
        expired = await n.key("vision", expires_at=(utc_now() - timedelta(days=1)).isoformat())
        await n.stop("one")
        writer, n.ledger = n.ledger, ReadOnlyLedger(Config(), paths, BootInfo("reading"))
        n.start("one")
        reader, n.ledger = n.ledger, writer
        await eventually(lambda: n.gateways["one"].is_ready)
        records = sorted(paths.ledger.iterdir())
        async with browser(n.urls["one"]) as b:
            assert code(await b.post(SIGN_IN, json={"key": expired})) == (401, "expired_api_key")
            cookie = (await b.post(SIGN_IN, json={"key": key})).headers["set-cookie"].partition(";")[0]
            assert (await b.get("/api/v1/tenants/search")).status_code == 200
            assert code(await b.post("/api/v1/tenants/search/keys", headers=OWN_PAGE)) == (403, "read_only")
            await b.delete(SIGN_IN, headers=OWN_PAGE)
            assert code(await b.get("/api/v1/keys", headers={"cookie": cookie})) == (401, "signed_out")
        assert sorted(paths.ledger.iterdir()) == records
        await reader.close()


async def made_by(n, key, **limits):
    answer = await n.call("head", "POST", "/api/v1/tenants/search/keys", key, json=limits)
    return answer.raise_for_status().json()["key"]


async def test_keys_share_the_rates_of_their_parent_besides_having_their_own(nodes):
    async with nodes(model("m")) as n:
        parent = await n.key("search", requests_per_minute=3)
        slow, fast = await made_by(n, parent, requests_per_minute=1), await made_by(n, parent, requests_per_minute=999)
        asked = [("one", slow), ("two", slow), ("two", fast), ("head", parent), ("one", fast), ("head", parent)]
        answers = [await n.chat(node, key) for node, key in asked]
        assert [answer.status_code for answer in answers] == [200, 429, 200, 200, 429, 429]
        assert ["shares that limit" in answer.text for answer in answers] == [False, False, False, False, True, False]
        assert not any(key.running for gateway in n.gateways.values() for key in gateway.rate_limiter._by_key.values())

        rival = await n.key("vision")
        assert code(await n.call("head", "POST", "/api/v1/tenants/search/keys", rival)) == (403, "wrong_tenant")


async def test_keys_together_never_spend_more_than_the_budget_of_their_parent(nodes):
    async with nodes(model("m", prices={"output_mtok": "1000"})) as n:
        parent = await n.key("search", monthly_budget="0.05")
        keys = [parent, await made_by(n, parent), await made_by(n, parent, monthly_budget="100")]

        async def spend(node, key):
            while (answer := await n.chat(node, key, max_tokens=5)).status_code == 200:
                pass
            return code(answer)

        assert set(await asyncio.gather(*map(spend, n.urls, keys))) == {(429, "insufficient_quota")}
        assert 40_000_000 <= (spent := (await n.usage("search"))["charged_nanos"]) <= 50_000_000
        assert (await n.call("head", "GET", "/api/v1/keys")).json()["data"][0]["month_nanos"] == spent
