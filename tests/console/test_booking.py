"""A booking's page shows its progress, speed and charges, and lets its tenant try the model."""

import json
import re
import subprocess
import sys
import threading

import pytest
from playwright.sync_api import expect

from cluster.common.units import MIB
from cluster.models import prepare
from cluster.protocol.verification import CheckResults
from serve_app.health.verifier import ReplicaVerifier
from tests.console.browser import HOST
from tests.support.fake_provider import USAGE, chunk
from tests.support.waiting import until

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"


@pytest.fixture
def add_model(server):
    def add(**keys):
        server.api.post("/api/v1/models", json={"name": "new", "min_replicas": 0, **keys}).raise_for_status()

    yield add
    for booking in server.api.get("/api/v1/bookings", params={"live": True}).json()["data"]:
        server.api.delete(f"/api/v1/bookings/{booking['id']}")
    server.api.delete("/api/v1/models/new").raise_for_status()


def step(console):
    return console.card("Progress").locator("[aria-current]")


def ask(console, prompt):
    console.page.get_by_label("Prompt").fill(prompt)
    console.press("Send")


def ask_the_provider(console, prompt):
    """Diverts the request to the fake provider, because the simulator says only plain words."""

    def divert(route):
        headers = {name: value for name, value in route.request.headers.items() if name != "x-slotbook-booking"}
        route.continue_(post_data=route.request.post_data_json | {"model": "theirs"}, headers=headers)

    console.page.route("**/chat/completions", divert)
    ask(console, prompt)


def test_it_follows_a_download_and_a_load(console, tenant, hub, monkeypatch, add_model):
    # The simulator would fetch no files.
    monkeypatch.setattr(prepare, "engine_for", lambda model, *_: "vllm" if model.source else "simulated")
    hub.publish("acme/new", {"config.json": b"{}", "model.safetensors": b"w" * 8 * MIB})
    hub.pause_after, hub.go_on = 4 * MIB, threading.Event()
    try:
        add_model(source="acme/new", engine="simulated", engine_args=["--load-s", "3600"])
        console.sign_in(tenant.key).press("New booking")
        console.submit("Book", model="new")
        expect(step(console)).to_have_text("Download")
        expect(console.card("Progress")).to_contain_text(re.compile(r"[1-5]\d% of this file"))
    finally:
        hub.go_on.set()
    expect(step(console)).to_have_text("Load")
    expect(console.stat("Charged")).to_have_text("0.00")


def test_it_shows_the_check_of_a_model_that_has_loaded(console, tenant, add_model, monkeypatch):
    monkeypatch.setattr(ReplicaVerifier, "results", lambda *_: CheckResults())  # as before its verdict
    add_model(engine="simulated")
    booking = tenant.ask_to_book("new").raise_for_status().json()
    expect(step(console.sign_in(tenant.key, f"bookings/{booking['id']}"))).to_have_text("Check")
    expect(console.card("Progress").locator(".done")).to_have_text(["Booked", "Download", "Load"])


def test_a_seat_shows_its_time_left_its_speed_beside_the_promise_and_its_charges(console, server, tenant):
    booking = tenant.ask_to_book("chat", "2h", kind="seat", tokens_per_s=5).raise_for_status().json()
    console.sign_in(tenant.key, f"bookings/{booking['id']}")
    expect(step(console)).to_have_text("Active")
    expect(console.stat("Time left")).to_have_text(re.compile(r"1h 5\dm"))
    expect(console.card("Speed")).to_contain_text("It has served no requests")

    ask(console, "Hello")
    expect(console.card("Try it")).to_contain_text("Served by your seat: 200 tokens")
    assert len(console.page.get_by_role("log").inner_text().split()) == 200
    expect(console.card("Speed").get_by_role("listitem")).to_contain_text(["Delivered", "Promised"])
    (period,) = tenant.http.get(f"/api/v1/bookings/{booking['id']}/statement").json()["delivered"]["periods"]
    plotted = float(re.search(r"([\d.]+) tokens/s", console.page.locator(".dot").first.get_attribute("title"))[1])
    assert plotted == pytest.approx(period["tokens_per_s"], abs=0.06)
    expect(console.page.get_by_label("Prompt")).to_have_value("Hello")
    above, below = re.findall(r"Charged\s+([\d.]+)", console.page.locator("main").inner_text())
    assert above == below

    console.press("Extend")
    console.submit("Extend", duration="1h")
    expect(console.stat("Time left")).to_have_text(re.compile(r"2h 5\dm"))
    console.press("Cancel")
    console.submit("Cancel the booking")
    expect(console.card("Try it")).to_have_count(0)
    statement = tenant.http.get(f"/api/v1/bookings/{booking['id']}/statement").json()
    charges = console.card("Charges and credits")
    expect(charges.locator("td:first-child")).to_have_text([*(line["text"] for line in statement["lines"]), "Charged"])
    assert float(console.stat("Charged").inner_text()) == pytest.approx(statement["charged_nanos"] / 1e9, rel=0.06)
    assert statement["lines"][0]["text"] in console.download(charges)

    console.go("bookings").press("Ended")
    expect(console.row("chat")).to_contain_text("cancelled")


def test_the_snippets_run_as_they_are(console, server, tenant):
    booking = tenant.book("chat")
    code = console.sign_in(tenant.key, f"bookings/{booking['id']}").card("Use it").locator("code")

    def run(*command):
        script = code.inner_text().replace(HOST, "127.0.0.1")
        return subprocess.check_output([*command, script], env=server.env() | {"OPENAI_API_KEY": tenant.key}, text=True)

    answer = run(sys.executable, "-c")
    choose = console.page.get_by_label("Client").select_option
    for client, piece in [  # tests/clients/installed runs these with the clients themselves.
        ("Codex", "model_context_window = 4096"),
        ("Claude Code", f"ANTHROPIC_BASE_URL='{console.origin}'"),
        ("Vercel AI SDK", 'slotbook("chat")'),
        ("OpenAI Agents SDK", f'AsyncOpenAI(base_url="{console.origin}/v1")'),
    ]:
        choose(client)
        expect(code).to_contain_text(piece)
    choose("Codex")
    expect(console.card("Use it")).to_contain_text("This model's context of 4,096 is too small for it.")
    choose("curl")
    assert json.loads(run("bash", "-c"))["choices"][0]["message"]["content"].split() == answer.split() != []
    console.press("Copy")
    expect(console.page.get_by_role("button", name="Copied")).to_be_visible()
    until(lambda: tenant.http.get(f"/api/v1/bookings/{booking['id']}/statement").json()["delivered"]["requests"] == 2)


def test_an_embedding_model_is_tried_and_is_not_shown_as_delivering_nothing(console, tenant, add_model):
    add_model(engine="simulated", task="embed")
    booking = tenant.book("new")
    ask(console.sign_in(tenant.key, f"bookings/{booking['id']}"), "Hello")
    expect(console.card("Try it")).to_contain_text("Served on your device: 64 dimensions.")
    expect(console.card("Use it")).to_contain_text("client.embeddings.create")
    expect(console.page.get_by_label("Client").locator("option")).to_have_text(["Python", "curl"])
    expect(console.card("Speed")).to_have_count(0)


def test_a_reranker_is_tried_on_a_query_and_its_documents(console, tenant, add_model):
    add_model(engine="simulated", task="rerank")
    console.sign_in(tenant.key, f"bookings/{tenant.book('new')['id']}")
    console.page.get_by_label("A query").fill("cats purr\ndogs bark\n\n<b>old</b> cats")
    console.press("Send")
    expect(console.page.get_by_role("log")).to_have_text("0.5000 <b>old</b> cats 0.0000 dogs bark")
    expect(console.card("Use it")).to_contain_text("client.rerank")
    expect(console.card("Speed")).to_have_count(0)


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_a_model_that_is_cut_off_while_it_reasons_shows_how_far_it_got(console, tenant, provider, field):
    booking = tenant.ask_to_book("chat").raise_for_status().json()
    provider.events = [chunk({field: "Let me "}), chunk({field: "think"}, "length"), USAGE, "[DONE]"]
    ask_the_provider(console.sign_in(tenant.key, f"bookings/{booking['id']}"), "Why?")
    expect(console.card("Try it")).to_contain_text("It was cut off there.")
    expect(console.page.get_by_role("log")).to_have_text("Let me think")


def test_names_and_answers_stay_text(console, server, tenant, provider, operator):
    def shows_it_as_text(viewer):
        expect(viewer.page.get_by_text(MARKUP).first).to_be_visible()
        expect(viewer.page.locator("b, img[src=x]")).to_have_count(0)

    key = server.api.post(f"/api/v1/tenants/{tenant.name}/keys", json={"name": MARKUP}).json()["key"]
    booking = tenant.ask_to_book("chat").raise_for_status().json()
    provider.events = [chunk({"role": "assistant", "content": MARKUP}, "stop"), USAGE, "[DONE]"]
    ask_the_provider(console.sign_in(key, f"bookings/{booking['id']}"), MARKUP)
    expect(console.page.get_by_role("log")).to_have_text(MARKUP)
    shows_it_as_text(console)
    for at in ("keys", "usage?by=key"):
        expect(console.go(at).row(MARKUP)).to_be_visible()
        shows_it_as_text(console)
    expect(operator("audit").row(MARKUP).first).to_be_visible()


def test_a_seat_says_what_overflowed_and_offers_the_seat_that_would_have_taken_it(console, tenant):
    size = {"prompt_tokens": 50, "requests_per_minute": 2}
    console.sign_in(tenant.key).press("New booking")
    console.fill(model="chat", kind="seat", tokens_per_s=5, **size)
    expect(console.dialog).to_contain_text(re.compile(r"up to 50 tokens, 2 a minute, with a first token in [\d.]+ s"))
    console.submit("Book")
    expect(step(console)).to_have_text("Active")
    expect(console.card("Details")).to_contain_text("Prompts of up to 50 tokens, 2 a minute")

    body = {"model": "chat", "max_tokens": 2, "messages": [{"role": "user", "content": "word " * 500}]}
    assert tenant.http.post("/v1/chat/completions", json=body).headers["x-slotbook-overflow"] == "prompt_tokens"
    expect(console.card("Requests")).to_contain_text("1 had too long a prompt")
    console.press("Book such a seat")
    longest = int(console.dialog.get_by_label("Longest prompt").input_value())
    assert 500 <= longest < 1000
    expect(console.dialog).to_contain_text(f"up to {longest} tokens")
