"""These tests sign in by OpenID Connect, between real gateways and a provider in another process."""

import socket
from contextlib import asynccontextmanager

import httpx
import pytest

from cluster.config.schema import Config
from tests.support.browser import OWN_PAGE, SIGN_IN, browser, code
from tests.support.builders import model
from tests.support.oidc_provider import consent, register, running_provider
from tests.support.server import HI
from tests.support.waiting import eventually

GRANTS = [
    {"subjects": "auditor", "role": "reader"},
    {"groups": "platform team", "role": "operator"},
    {"groups": ["search", "ranking"], "tenant": "search"},
    {"groups": "vision", "tenant": "never-created"},
]
ADMIN = {"sub": "admin", "groups": "platform team"}


@pytest.fixture(scope="module")
def issuer():
    with running_provider() as issuer:
        yield issuer


@pytest.fixture
def signing_in(nodes, issuer, monkeypatch):
    @asynccontextmanager
    async def running(*models):
        async with nodes(*models) as n:
            await n.key("search")
            client = register(issuer, n.urls["head"])
            monkeypatch.setenv("CLIENT_SECRET", client["client_secret"])
            n.oidc = {"issuer": issuer, "client_id": client["client_id"], "client_secret_env": "CLIENT_SECRET"}
            await configure(n)
            yield n

    return running


async def configure(n, **changes):
    oidc = n.oidc | {"grants": GRANTS} | changes
    config = Config(models=n.ledger.plane.config.models, oidc=oidc, gateway={"public_url": n.urls["head"]})
    await n.ledger.session.take_over(config, None)
    await eventually(lambda: all(gateway.snapshot.oidc == config.oidc for gateway in n.gateways.values()))


async def authorize(b, person, **changes):
    """Begins a sign-in, consents at the provider as `person`, and returns the URL of the callback."""
    url = httpx.URL((await b.get(f"{SIGN_IN}/oidc")).headers["location"])
    return await consent(url.copy_merge_params(changes), **person)


async def outcome(b, url):
    """Follows the URL, and returns the role that was signed in or else the error's code."""
    location = (await b.get(url)).headers["location"]
    caller = (await b.get(SIGN_IN)).json()["caller"]
    if location == "/console":
        return caller["role"]
    assert caller is None
    return location.removeprefix("/console?error=")


async def test_people_get_the_first_role_that_names_them_and_lose_it_with_the_mapping(signing_in):
    people = [
        {"sub": "auditor", "groups": ["platform team"]},
        # This person's groups are in the ID token, and the others' are in the userinfo.
        {"sub": "admin", "fault": {"groups": ["platform team"]}},
        {"sub": "member", "groups": ["lunch", "ranking"], "email": "rank@example.org"},
    ]
    async with (
        signing_in(model("m")) as n,
        browser(n.urls["one"]) as reader,
        browser(n.urls["one"]) as admin,
        browser(n.urls["one"]) as member,
    ):
        assert (await member.get(SIGN_IN)).json() == {"oidc": True, "caller": None}
        browsers = (reader, admin, member)
        roles = [await outcome(b, await authorize(b, person)) for b, person in zip(browsers, people, strict=True)]
        assert (roles, list(member.cookies)) == (["reader", "operator", "tenant"], ["slotbook_sign_in"])

        entries = (await reader.get("/api/v1/audit")).json()["data"]
        entry = next(entry for entry in entries if entry["action"] == "signed_in")
        assert (entry["by_name"], entry["summary"]) == ("search: rank@example.org", "Signed in by OpenID Connect")
        chat = {"model": "m", "messages": HI, "max_tokens": 2}
        (await member.post("/v1/chat/completions", json=chat, headers=OWN_PAGE)).raise_for_status()
        assert (await n.usage("search", key=entry["by"]))["requests"] == 1
        assert code(await reader.post("/api/v1/keys", headers=OWN_PAGE)) == (403, "reader_key")

        for grants in (GRANTS[1:2], GRANTS):
            await configure(n, grants=grants)
            assert [(await b.get("/api/v1/keys")).status_code for b in browsers] == [401, 200, 401]


async def test_whatever_does_not_hold_signs_nobody_in(signing_in):
    faults = [{"forged": True}, {"iss": "http://127.0.0.1:1"}, {"aud": "another"}, {"exp": 10**9}, {"nonce": None}]
    async with signing_in() as n, browser(n.urls["head"]) as b, browser(n.urls["head"]) as other:
        for fault in faults:
            assert await outcome(b, await authorize(b, ADMIN | {"fault": fault})) == "oidc_failed", fault
        for changed in ({"nonce": "another"}, {"code_challenge": "a" * 43}):
            assert await outcome(b, await authorize(b, ADMIN, **changed)) == "oidc_failed"
        assert await outcome(b, await authorize(b, ADMIN, state="änother")) == "oidc_expired"
        assert await outcome(other, await authorize(b, ADMIN)) == "oidc_expired"
        assert await outcome(b, await authorize(b, {})) == "oidc_refused"
        for groups, expected in [(["lunch", 7], "no_role"), ({"search": 1}, "no_role"), ("vision", "tenant_not_found")]:
            assert await outcome(b, await authorize(b, {"sub": "outsider", "groups": groups})) == expected

        back = await authorize(b, ADMIN)
        other.cookies.update(b.cookies)
        assert [await outcome(b, back), await outcome(other, back)] == ["operator", "oidc_failed"]


async def test_with_entras_claims_a_grant_goes_by_oid_and_withheld_groups_are_named(signing_in, caplog):
    """The tokens have the claims that Microsoft documents for a person who is in more than 200 groups."""
    oid = "00000000-0000-0000-0000-000000000001"
    grants = [*GRANTS, {"subjects": oid, "subject_claim": "oid", "role": "reader"}]
    async with signing_in() as n:
        await configure(n, grants=grants)
        source = {"src1": {"endpoint": f"{n.urls['head']}/never-asked"}}
        overage = {"_claim_names": {"groups": "src1"}, "_claim_sources": source}
        for person, claims, expected in [
            ("pairwise-1", {"oid": oid}, "reader"),
            ("pairwise-2", {"oid": oid, **overage}, "reader"),
            (oid, {"oid": "another"}, "no_role"),
            ("pairwise-3", overage, "groups_withheld"),
            ("pairwise-4", {"hasgroups": True}, "groups_withheld"),
            ("pairwise-5", {"_claim_names": {"address": "src1"}}, "no_role"),
        ]:
            async with browser(n.urls["head"]) as b:
                assert await outcome(b, await authorize(b, {"sub": person, "fault": claims})) == expected, person
        assert [f"withheld the groups of pairwise-{n}" in caplog.text for n in (1, 2, 3)] == [False, True, True]


async def test_an_address_names_a_member_unless_the_provider_calls_it_unverified(signing_in):
    async with signing_in() as n, browser(n.urls["head"]) as b:
        await configure(n, grants=[{"tenant": "search", "member_claim": "email"}])
        person = {"sub": "student", "email": "student001@example.org"}
        await n.call("head", "POST", "/api/v1/tenants/search/members", json={"member": person["email"]})
        assert await outcome(b, await authorize(b, person | {"fault": {"email_verified": False}})) == "no_role"
        assert await outcome(b, await authorize(b, person)) == "tenant"
        assert (await b.get(SIGN_IN)).json()["caller"]["member"] == person["email"]


async def test_the_page_that_was_asked_for_is_kept_and_never_leads_off_the_console(signing_in):
    async with signing_in() as n, browser(n.urls["head"]) as b:

        async def ends_at(page, person=ADMIN):
            url = httpx.URL((await b.get(f"{SIGN_IN}/oidc", params={"page": page})).headers["location"])
            return (await b.get(await consent(url, **person))).headers["location"]

        assert await ends_at("/keys?tenant=a%40b&role=tenant") == "/console#/keys?tenant=a%40b&role=tenant"
        assert await ends_at("/usage", {"sub": "outsider"}) == "/console?error=no_role#/usage"
        assert await ends_at("//elsewhere.test/\r\nx: é;") == "/console#//elsewhere.test/%0D%0Ax:%20%C3%A9;"
        assert [await ends_at(page) for page in ("x" * 5000, "")] == ["/console"] * 2


async def test_a_public_client_works_and_a_wrong_setting_is_logged(signing_in, issuer, monkeypatch, caplog):
    async with signing_in() as n, browser(n.urls["head"]) as b:
        monkeypatch.setenv("CLIENT_SECRET", "a-wrong-secret")
        assert await outcome(b, await authorize(b, ADMIN)) == "oidc_failed"
        assert ("invalid_client" in caplog.text, "a-wrong-secret" in caplog.text) == (True, False)
        with socket.socket() as closed:
            closed.bind(("127.0.0.1", 0))
            for wrong in (f"http://127.0.0.1:{closed.getsockname()[1]}", f"{issuer}/nothing"):
                await configure(n, issuer=wrong)
                assert await outcome(b, f"{SIGN_IN}/oidc") == "oidc_unavailable"

        public = register(issuer, n.urls["head"], token_endpoint_auth_method="none")
        await configure(n, client_id=public["client_id"], client_secret_env=None)
        assert await outcome(b, await authorize(b, ADMIN)) == "operator"


async def test_without_a_provider_the_console_is_told_so(nodes):
    async with nodes() as n, browser(n.urls["head"]) as b:
        for path in ("oidc", "oidc/callback?code=1&state=2"):
            assert await outcome(b, f"{SIGN_IN}/{path}") == "oidc_not_configured"
