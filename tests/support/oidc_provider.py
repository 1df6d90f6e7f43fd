"""Runs a real OpenID Connect provider on loopback. It is npm's oidc-provider, which needs Node.js."""

import subprocess
from contextlib import contextmanager
from pathlib import Path

import httpx

from tests.support import npm

SOURCE = Path(__file__).with_name("oidc")


@contextmanager
def running_provider():
    """Runs the provider, and yields its issuer URL."""
    folder = npm.installed(SOURCE)
    with subprocess.Popen(["node", "provider.mjs"], cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield next(line for line in process.stdout if line.startswith("http://127.0.0.1:")).strip()
        finally:
            process.kill()


def register(issuer, slotbook_url, **metadata):
    client = {"redirect_uris": [f"{slotbook_url}/api/v1/sign-in/oidc/callback"], **metadata}
    return httpx.post(f"{issuer}/reg", json=client, trust_env=False).raise_for_status().json()


async def consent(url, **claims):
    """Follows `url` as the person with these claims, or refuses with none, and returns the provider's redirect."""
    async with httpx.AsyncClient(trust_env=False) as browser:
        login = (await browser.get(url)).next_request.url
        return (await browser.send((await browser.post(login, json=claims)).next_request)).next_request.url
