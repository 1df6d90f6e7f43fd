"""An operator changes a model, reloads the file and rotates a provider's key, and a tenant sees the prices."""

import json
from contextlib import closing

import pytest
from playwright.sync_api import expect

from tests.support.builders import gpu
from tests.support.hosted_providers import OpenAi
from tests.support.standalone import OPERATOR_KEY, Standalone


@pytest.fixture
def own(paths, monkeypatch):
    monkeypatch.setenv("THEIR_KEY", "sk-old")
    with closing(OpenAi("sk-old")) as provider:
        models = [{"name": "gpt", "providers": [{"url": provider.url, "api_key_env": "THEIR_KEY"}]}]
        server = Standalone(paths, [gpu("a")], models=models)
        server.provider, server.config_file = provider, paths.state / "slotbook.yaml"
        server.config_file.write_text(
            json.dumps({"models": models, "gateway": {"queue_size": 9}, "cache": {"quota": 5}})
        )
        with server:
            yield server


def test_a_models_keys_are_changed_and_its_tenants_see_them(visit, own):
    console = visit(own).sign_in(OPERATOR_KEY, "models")
    dialog = console.page.get_by_role("dialog")
    console.press("Change", console.card("gpt"))
    for label, value in {"Output": "2.50", "Context": "64000", "Other keys": '{"aliases": ["old"]}'}.items():
        dialog.get_by_label(label, exact=True).fill(value)
    console.press("Save", dialog)
    expect(console.card("gpt")).to_contain_text("64,000 tokens")
    console = visit(own).sign_in(own.tenant().key, "models")
    expect(console.row("old")).to_have_text("old64,000 tokens002.50By quote1")


def test_the_file_is_reloaded_and_a_key_is_rotated(visit, own):
    console = visit(own).sign_in(OPERATOR_KEY, "configuration")
    dialog = console.page.get_by_role("dialog")
    console.press("Reload", console.card("Configuration file"))
    expect(dialog).to_contain_text("gateway.queue_sizeNot set9")
    expect(dialog).to_contain_text("until a restart:KeyFromTocache.quota")
    console.press("Reload", dialog)
    expect(console.card("Configuration file")).to_contain_text("Last reload")

    own.provider.key = "sk-new"
    console.press("Rotate", console.row("THEIR_KEY"))
    dialog.get_by_label("Key", exact=True).fill("sk-new")
    expect(dialog).to_contain_text("The providers of gpt get this key.")
    console.press("Store", dialog)
    expect(console.row("THEIR_KEY")).to_contain_text("Stored")
    assert "sk-new" not in console.page.content()
