"""Makes HTTP clients that keep cookies as a browser does, for the tests of sign-in."""

import httpx

from tests.support.waiting import PATIENCE_S

SIGN_IN = "/api/v1/sign-in"
OWN_PAGE = {"x-slotbook-console": "1"}


def browser(url, **keywords):
    return httpx.AsyncClient(base_url=url, trust_env=False, timeout=PATIENCE_S, **keywords)


def code(answer):
    return answer.status_code, answer.json()["error"]["code"]
