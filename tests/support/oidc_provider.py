"""A real OpenID Connect provider on loopback: npm's oidc-provider, which needs Node.js."""

import hashlib
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import httpx

from cluster.paths import Paths

SOURCE = Path(__file__).with_name("oidc")


@contextmanager
def running_provider():
    """Gives its issuer."""
    lock = hashlib.sha256((SOURCE / "package-lock.json").read_bytes()).hexdigest()[:12]
    folder = shutil.copytree(SOURCE, Paths.find().engines / f"oidc-provider-{lock}", dirs_exist_ok=True)
    if not (folder / "node_modules/.package-lock.json").exists():  # npm writes it last
        quiet = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier"]
        subprocess.run(["npm", "ci", *quiet], cwd=folder, check=True)
    with subprocess.Popen(["node", "provider.mjs"], cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield next(line for line in process.stdout if line.startswith("http://127.0.0.1:")).strip()
        finally:
            process.kill()


def register(issuer, slotbook_url, **metadata):
    client = {"redirect_uris": [f"{slotbook_url}/api/v1/sign-in/oidc/callback"], **metadata}
    return httpx.post(f"{issuer}/reg", json=client, trust_env=False).raise_for_status().json()


async def consent(url, **claims):
    """Where the provider sends a browser back to, which came to `url` as that person. With no claims they refuse."""
    async with httpx.AsyncClient(trust_env=False) as browser:
        login = (await browser.get(url)).next_request.url
        return (await browser.send((await browser.post(login, json=claims)).next_request)).next_request.url
