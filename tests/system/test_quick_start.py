"""Follows the README from an empty cache, with real models.

The wheel is installed outside the checkout with no pins, so it gets the newest dependencies, as a user does. uv does
that in a tenth of pip's time.
"""

import json
import re
import shlex
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from tests.support.local_http import LocalHttp
from tests.support.locations import FIXTURES, ROOT
from tests.support.server import Server
from tests.support.smol import ANSWER, ANSWER_TOKENS, QUESTION

EMBEDDINGS = json.loads((FIXTURES / "embeddings/expected.json").read_text())["cases"]
CHAT = {
    "model": "smol",
    "messages": [{"role": "user", "content": QUESTION}],
    "temperature": 0,
    "max_tokens": ANSWER_TOKENS,
}


class NoNetwork(LocalHttp):
    """This proxy lets nothing through, and records what was asked of it."""

    attempts = ()

    def handle(self, request):
        self.attempts += (request.path,)
        request.answer(502)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed") / ".venv"  # It has the name that the README activates.
    uv = [sys.executable, "-m", "uv", "--quiet", "--no-cache"]
    subprocess.run([*uv, "venv", "--python", sys.executable, folder], check=True)
    subprocess.run([*uv, "build", "--wheel", "--python", folder, "--out-dir", folder, ROOT], check=True)
    subprocess.run([*uv, "pip", "install", "--python", folder, *folder.glob("*.whl")], check=True)
    return folder / "bin/slotbook"


def in_the_readme(server):
    """Returns the README's first three blocks of code, for this server's port."""
    text = (ROOT / "README.md").read_text().replace(":8000", f":{server.port}")
    return re.findall(r"```\w+\n(.*?)```", text, re.DOTALL)[:3]


def ask(client):
    raw = client.chat.completions.with_raw_response.create(**CHAT)
    assert raw.parse().choices[0].message.content == ANSWER
    return raw.headers["x-slotbook-tier"], raw.parse().usage


def embed(server):
    """Adds an embedding model, checks its vectors against the reference, and removes it again."""
    server.cli("model", "add", "minilm", "Xenova/all-MiniLM-L6-v2", "--set", "task=embed")
    answer = server.tenant().openai.embeddings.create(model="minilm", input=[case["text"] for case in EMBEDDINGS])
    vectors, expected = np.array([one.embedding for one in answer.data]), np.array([c["vector"] for c in EMBEDDINGS])
    assert min((vectors * expected).sum(axis=1) / np.linalg.norm(expected, axis=1)) >= 0.999
    assert answer.usage.prompt_tokens == sum(len(case["ids"]) for case in EMBEDDINGS)
    server.cli("model", "remove", "minilm")
    return answer.usage


@pytest.mark.timeout(1800)  # whichever test comes first installs the wheel
def test_the_wheel_holds_every_file_of_the_console(installed):
    (wheel,) = installed.parents[1].glob("*.whl")
    files = {str(path.relative_to(ROOT)) for path in (ROOT / "serve_app/console/static").rglob("*") if path.is_file()}
    with zipfile.ZipFile(wheel) as packed:
        assert "serve_app/console/static/index.html" in files <= set(packed.namelist())


@pytest.mark.timeout(1800)  # it downloads about a gigabyte
def test_a_real_chat_under_a_booking_and_an_embedding_and_again_without_the_network(installed, tmp_path):
    no_network = NoNetwork()
    offline = {f"{scheme}_proxy": no_network.url for scheme in ("http", "https")} | {"no_proxy": "127.0.0.1"}
    own = {"SLOTBOOK_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": ""}
    own["PYTHONDONTWRITEBYTECODE"] = ""  # uv compiles nothing, so each of Ray's processes would compile all it imports.
    with Server(tmp_path, command=installed, env=own) as server:
        online = server.env
        server.env = online | offline
        assert server.launch().process.wait() == 1
        assert (len(server.output.splitlines()), "first start needs the network" in server.output) == (1, True)

        server.env = online
        server.start()
        assert "Downloading model.safetensors" in server.output
        assert (server.state / "operator.key").stat().st_mode & 0o777 == 0o600
        client = server.tenant().openai
        assert [model.id for model in client.models.list()] == ["smol"]
        tier, spot = ask(client)
        assert tier == "spot"
        assert server.cli("usage", "--json")["charged_nanos"] == spot.prompt_tokens * 100 + spot.completion_tokens * 200
        embedded = embed(server)

        set_up, first_booking, first_request = in_the_readme(server)
        script = f"{first_booking}{shlex.quote(sys.executable)} -c {shlex.quote(first_request)}\necho $OPENAI_API_KEY"
        env = server.env | {"SLOTBOOK_URL": server.url}
        output = subprocess.check_output(["bash", "-ec", script], cwd=installed.parents[2], env=env, text=True)
        *_, tier, key = output.splitlines()
        client = client.with_options(api_key=key)
        (booking,) = server.cli("bookings", "--json")["data"]
        assert (booking["state"], tier) == ("active", "gpu")
        tier, again = ask(client)
        assert (tier, again.prompt_tokens, again.total_tokens) == ("gpu", spot.prompt_tokens, spot.total_tokens)
        assert [usage.prompt_tokens_details.cached_tokens for usage in (spot, again)] == [0, spot.prompt_tokens - 1]
        stream = client.chat.completions.create(**CHAT, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == ANSWER
        before = server.cli("usage", "--json")
        assert (before["requests"], before["input_tokens"]) == (5, 4 * spot.prompt_tokens + embedded.prompt_tokens)
        assert (server.stop(), server.processes()) == (0, set())

        server.env, no_network.attempts = online | offline, ()
        assert "files ready" in server.cli("doctor", *server.flags)
        # Without MAKEFLAGS, by which `make test` would pass its own ARGS on.
        server.env |= {"ARGS": shlex.join(map(str, server.flags)), "MAKEFLAGS": ""}
        server.start("bash", "-c", f"cd {shlex.quote(str(ROOT))}; exec {set_up.splitlines()[0]}")
        (resumed,) = server.cli("bookings", "--json")["data"]
        assert (resumed["id"], resumed["state"], resumed["end"]) == (booking["id"], "active", booking["end"])
        assert server.cli("usage", "--json")["output_tokens"] == before["output_tokens"]
        assert (ask(client)[0], no_network.attempts) == ("gpu", ())
    no_network.close()
