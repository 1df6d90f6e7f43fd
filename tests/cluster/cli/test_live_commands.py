"""An operator changes prices, reloads the file and rotates a key, through the commands and under running requests."""

import json
import logging
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from cluster.config.file import load_config
from tests.support.builders import gpu, model
from tests.support.choosy_provider import ChoosyProvider
from tests.support.fake_provider import HELLO
from tests.support.hosted_providers import OpenAi
from tests.support.local_http import free_port
from tests.support.server import SLOTBOOK, run_cli
from tests.support.standalone import OPERATOR_KEY, Standalone
from tests.support.waiting import until

PRICES = {"input_mtok": "1.00", "output_mtok": "2.00"}


def cli(server, *arguments, key=OPERATOR_KEY, check=True):
    return run_cli(SLOTBOOK, arguments, server.env(key), server.paths.state, check)


def test_a_request_pays_the_price_that_it_began_with_and_tenants_see_the_new_one(paths):
    with closing(ChoosyProvider()) as provider, ThreadPoolExecutor() as pool:
        theirs = {"name": "team/m", "context": 8192, "providers": [{"url": provider.url}], "prices": PRICES}
        with Standalone(paths, [gpu("a")], models=[theirs, model("own")]) as server:
            tenant, provider.answer = server.tenant(credit="1"), [HELLO[0], go_on := threading.Event(), *HELLO[1:]]
            in_flight, (engine,) = pool.submit(tenant.chat, "team/m"), server.engines("own")
            until(lambda: provider.asked)
            assert '"output_mtok": "20.5"' in cli(server, "model", "set", "team/m", "prices.output_mtok=20.5")
            go_on.set()
            in_flight.result().raise_for_status()
            tenant.chat("team/m").raise_for_status()
            assert tenant.usage()["charged_nanos"] == (7_000 + 2 * 2_000) + (7_000 + 2 * 20_500)

            prices = {"input_mtok": "1.00", "cached_input_mtok": "1.00", "output_mtok": "20.5", "seat_tok_s_hour": None}
            prices["batch_factor"] = "1"  # Only an outside provider serves the model.
            for key in (tenant.key, OPERATOR_KEY):
                shown = cli(server, "model", "show", "team/m", "--json", key=key)
                assert (shown["context"], shown["prices"], provider.url in str(shown)) == (
                    8192,
                    prices,
                    key != tenant.key,
                )
                assert "team/m 8192 1.00 1.00 20.5 -" in " ".join(cli(server, "model", key=key).split())
            assert tenant.http.patch("/api/v1/models/team/m", json={"prices": None}).status_code == 403
            assert "Changed prices of the model team/m" in cli(server, "audit")

            server.api.patch("/api/v1/models/own", json={"prices": {"input_mtok": 3}}).raise_for_status()
            too_large = server.api.patch("/api/v1/models/own", json={"engine_args": {"memory-gib": 900}})
            assert too_large.is_client_error, too_large.text
            assert [one["pid"] for one in server.engines("own")] == [engine["pid"]]
            assert "KEY=VALUE" in cli(server, "model", "set", "own", "slots", check=False)


def test_a_dead_provider_is_removed_with_its_fault_under_a_request_to_the_next(paths):
    with closing(ChoosyProvider()) as provider, ThreadPoolExecutor() as pool:
        dead = [{"url": f"http://127.0.0.1:{free_port()}"} for _ in range(2)]
        models = [{"name": "m", "providers": [dead[0], {"url": provider.url}, dead[1]]}]
        with Standalone(paths, [gpu("a")], models=models) as server:
            tenant, provider.answer = server.tenant(), [HELLO[0], go_on := threading.Event(), *HELLO[1:]]
            in_flight = pool.submit(tenant.chat, "m")
            until(lambda: provider.asked and len(server.api.get("/api/v1/faults").json()["data"]) == 2)
            server.api.patch("/api/v1/models/m", json={"providers": {"0": None, "2": None}}).raise_for_status()
            go_on.set()
            assert [in_flight.result().status_code, tenant.chat("m").status_code] == [200, 200]
            until(lambda: not server.api.get("/api/v1/faults").json()["data"])


@pytest.fixture
def hosted(paths):
    """Yields a server that was started from a file with no models, and a provider."""
    with closing(OpenAi("sk-first-secret")) as provider:
        server = Standalone(paths, [gpu("a")])
        server.config_file = paths.state / "slotbook.yaml"
        server.config_file.write_text("models: []")
        with server:
            yield server, provider


def test_a_provider_is_added_by_a_reload_and_its_key_is_rotated_and_never_shown(hosted, caplog):
    def set_key(name, typed):
        command = [SLOTBOOK, "provider-key", "set", name]
        done = subprocess.run(command, input=typed.encode(), env=server.env(), capture_output=True)
        return (done.stdout + done.stderr).decode()

    def post_key(key, name="THEIR_KEY"):
        return server.api.post(
            f"/api/v1/provider-keys/{name}", json={"key": key}, headers={"idempotency-key": key[-9:].strip()}
        )

    (server, provider), shown = hosted, []
    caplog.set_level(logging.DEBUG)
    gpt = {"name": "gpt", "providers": [{"url": provider.url, "api_key_env": "THEIR_KEY"}]}
    server.config_file.write_text(json.dumps({"models": [gpt], "cache": {"quota": "1GiB"}}))
    assert "provider-key set" in cli(server, "reload", check=False)
    shown.append(set_key("THEIR_KEY", "\ufeffsk-first-secret\r\n"))
    assert "Stored THEIR_KEY." in shown[-1]
    preview, tenant = cli(server, "reload", "--dry-run", "--json"), server.tenant()
    assert ([change["key"] for change in preview["changes"]], tenant.chat("gpt").status_code) == (["models.gpt"], 404)
    assert "except for cache.quota" in cli(server, "reload", "--confirm", preview["confirmation"])
    assert tenant.chat("gpt").status_code == 200

    refusals = [post_key("sk-wrong-secret"), post_key("sk-two secret\n"), post_key("sk-x", name="gsk_misplaced_secret")]
    assert [one.json()["error"]["code"] for one in refusals] == ["key_refused", "invalid_value", "invalid_value"]
    assert tenant.chat("gpt").status_code == 200
    provider.key = "sk-second-secret"
    assert tenant.chat("gpt").status_code >= 500
    assert post_key("sk-second-secret").json()["models"] == ["gpt"]
    until(lambda: tenant.chat("gpt").status_code == 200)
    assert tenant.http.get("/api/v1/provider-keys").status_code == 403

    server.stop()
    server.config = load_config(server.config_file)
    assert server.start().tenant().chat("gpt").status_code == 200
    assert "THEIR_KEY stored" in " ".join(cli(server, "provider-key").split())
    paths = ("audit", "models", "models/gpt", "provider-keys", "faults", "config")
    shown += [server.api.get(f"/api/v1/{path}").raise_for_status().text for path in paths]
    assert "Stored the provider key THEIR_KEY" in shown[1] and "Reloaded the configuration" in shown[1]
    shown += [one.text for one in refusals] + [line for line in caplog.messages if "misplaced" not in line]
    shown += [file.read_bytes().decode("latin-1") for file in server.paths.state.rglob("*") if file.is_file()]
    assert [text for text in shown if "-secret" in text or "_secret" in text.replace("client_secret", "")] == []
