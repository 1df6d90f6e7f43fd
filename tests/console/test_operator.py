"""An operator watches and manages devices, models, tenants and limits, and a reader only watches."""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

from playwright.sync_api import expect

from cluster.models import prepare
from tests.support.waiting import until


def comes_to_show(console, part, text):
    until(lambda: console.refresh() or part.filter(has_text=text).count())


def test_devices_show_their_readings_slots_and_queue(operator, server, tenant):
    (engine,) = until(lambda: server.engines("chat"))
    console = operator("devices")
    expect(console.page.get_by_role("link", name="Ray dashboard")).to_have_attribute("href", server.dashboard)
    row = console.row(engine["devices"][0])
    expect(row).to_contain_text(re.compile(r"2 of 24 GiB\d+ °C\d+ Wchat · 0 of 4"))
    with ThreadPoolExecutor() as pool:
        os.kill(engine["pid"], signal.SIGSTOP)  # so that its slots stay taken
        try:
            answers = [pool.submit(tenant.chat, "chat") for _ in range(6)]
            comes_to_show(
                console, console.page.get_by_role("region"), re.compile("2 requests waiting for chat.*4 of 4")
            )
            expect(console.stat("Waiting")).to_have_text("2")
        finally:
            os.kill(engine["pid"], signal.SIGCONT)
    assert [answer.result().status_code for answer in answers] == [200] * 6
    console.page.get_by_role("searchbox").fill("small")
    expect(console.page.get_by_role("region")).to_have_count(1)
    console.page.reload()
    expect(console.page.get_by_role("region")).to_have_count(1)


def test_models_show_their_profile_and_are_loaded_and_unloaded(operator, server):
    console = operator("models")
    expect(console.card("chat").get_by_role("img").locator(".dot")).to_have_count(3)
    expect(console.card("chat")).to_contain_text("passed")
    server.api.post(
        "/api/v1/models", json={"name": "rare", "engine": "simulated", "min_replicas": 0}
    ).raise_for_status()
    try:
        for command, replicas in (("Keep loaded", "1, at least 1"), ("Unload", "0, loaded on demand")):
            comes_to_show(console, console.card("rare"), command)
            console.press(command, console.card("rare"))
            console.submit(command)
            comes_to_show(console, console.card("rare"), replicas)
    finally:
        server.api.delete("/api/v1/models/rare").raise_for_status()


def test_a_model_is_fetched_without_being_loaded(operator, server, hub, monkeypatch):
    # The simulator would fetch no files.
    monkeypatch.setattr(prepare, "engine_for", lambda model, *_: "vllm" if model.source else "simulated")
    hub.publish("acme/rare", {"config.json": b"{}", "model.safetensors": b"w"})
    model = {"name": "team/rare", "source": "acme/rare", "engine": "simulated", "min_replicas": 0}
    server.api.post("/api/v1/models", json=model).raise_for_status()
    try:
        console = operator("models")
        expect(card := console.card("team/rare")).to_contain_text("Not fetched")
        console.press("Fetch", card)
        console.submit("Fetch")
        comes_to_show(console, card, re.compile("unloaded.*CacheOn head, spare"))
        assert ("model.safetensors", 0) in hub.downloads
    finally:
        server.api.delete("/api/v1/models/team/rare").raise_for_status()


def test_a_drain_takes_a_node_off_sale_until_it_is_undone(operator, server):
    console = operator("devices")
    console.press("Drain", console.card("spare"))
    console.submit("Drain")
    comes_to_show(console, console.card("spare").locator(".badge"), "drained")
    expect(console.go("calendar").page.get_by_role("button", name=re.compile("^Drained"))).to_be_visible()

    console.go("devices").press("Undo the drain")
    console.submit("Undo the drain")
    expect(console.stat("In service")).to_have_text("2")
    assert server.api.get("/api/v1/nodes/spare").json()["state"] == "ready"


def test_a_quarantine_is_cleared_only_once_the_memory_is_back(operator, server):
    leaky = {"name": "leaky", "engine": "simulated", "engine_args": ["--leak"]}
    server.api.post("/api/v1/models", json=leaky).raise_for_status()
    ((name,),) = (engine["devices"] for engine in until(lambda: server.engines("leaky")))
    server.api.delete("/api/v1/models/leaky").raise_for_status()
    console = operator("devices")
    console.refusals_expected.add(409)
    comes_to_show(console, row := console.row(name), "quarantined")
    console.press("Clear quarantine", row)
    console.press("Clear quarantine", console.dialog)
    expect(console.dialog.get_by_role("alert")).to_contain_text("still taken")

    node = next(device["node"] for device in server.devices() if device["id"] == name)
    next(server.paths_of(node).run.glob("memory/*/*.leaked")).unlink()
    console.submit("Clear quarantine")
    comes_to_show(console, console.stat("In service"), "2")


def test_maintenance_shows_whom_it_hits_and_tenants_do_not_see_its_reason(operator, console, tenant):
    day = (datetime.now(UTC) + timedelta(days=2)).date()
    tenant.ask_to_book("chat", start=f"{day}T09:00:00Z", gpu_type="Small").raise_for_status()
    admin = operator(f"calendar?day={day}")
    admin.press("Plan maintenance")
    admin.submit("Review", devices="spare", start=f"{day}T08:00", duration="6h", reason="New <b>driver</b>")
    expect(admin.dialog).to_contain_text(f"chat for {tenant.name}")
    admin.submit("Plan it")
    expect(block := admin.page.get_by_role("button", name="Maintenance, New <b>driver</b>")).to_be_visible()

    console.sign_in(tenant.key, f"calendar?day={day}")
    console.page.get_by_role("button", name="chat").click()  # it is not hidden under the maintenance
    expect(console.dialog).to_contain_text("Its device has maintenance")
    assert "driver" not in console.page.content()

    block.click()
    admin.press("Remove", admin.dialog)
    admin.submit("Remove")
    expect(block).to_have_count(0)


def test_tenants_credit_and_limits_are_changed_and_audited(operator, server):
    console = operator("tenants")
    console.refusals_expected.add(400)
    console.press("New tenant")
    console.submit("Add the tenant", name="vision", credit="20")
    console.press("Add credit", row := console.row("vision"))
    console.fill(amount="a lot")
    console.press("Add credit", console.dialog)
    expect(console.dialog.get_by_role("alert")).to_contain_text("amount")
    console.submit("Add credit", amount="5.50")
    console.press("Settings", row)
    console.submit("Save", monthly_budget="300", weight=2)
    expect(row.get_by_role("cell")).to_contain_text(["vision", "0.00 of 300.00", "25.50", "25.50", "2"])

    row.get_by_role("link", name="Keys").click()
    console.press("New key")
    console.submit("Make the key", name="first")
    console.submit("Done")
    console.press("Limits", console.row("first"))
    console.submit("Save", concurrency=3)
    expect(console.card("Keys of vision").locator("tbody tr")).to_contain_text(["3 at once"])

    for typed, shown, seconds in (("36h", "1d 12h", 36 * 3600), ("", "None", None)):
        console.page.get_by_role("link", name="Limits").click()
        console.press("Change", console.row("Longest booking"))
        console.submit("Save", longest_booking=typed)
        expect(console.row("Longest booking")).to_contain_text(shown)
        assert server.api.get("/api/v1/capacity").json()["longest_booking"] == seconds

    entries = server.api.get("/api/v1/audit", params={"limit": 7}).json()["data"]
    expect(console.go("audit").page.locator("tbody tr")).to_contain_text([entry["summary"] for entry in entries])
    expect(console.row("5.50")).to_contain_text("vision")


def test_a_reader_sees_every_page_and_is_offered_no_change(console, server, tenant):
    tenant.ask_to_book("chat").raise_for_status()
    console.sign_in(server.api.post("/api/v1/keys", json={"role": "reader"}).json()["key"])
    changes = re.compile("New|Plan|Extend|Cancel|Revoke|Limits|Drain|load|Add|Change|Rotate|Import")
    for at in (
        "calendar",
        "bookings",
        "usage",
        "requests",
        "keys",
        "devices",
        "hosts",
        "models",
        "tenants",
        "limits",
        "configuration",
        "import",
        "earnings",
        "audit",
    ):
        expect(console.go(at).page.get_by_role("alert")).to_have_count(0)
        expect(console.page.get_by_role("button", name=changes)).to_have_count(0)


def test_a_sleeping_engine_and_its_adapters_are_shown(operator, server):
    adapters = {"napper-sql": {"source": "acme/sql", "tenants": "search"}}
    config = {"name": "napper", "engine": "simulated", "engine_args": "--enable-sleep-mode", "adapters": adapters}
    server.api.post("/api/v1/models", json=config).raise_for_status()
    try:
        until(lambda: server.model("napper")["adapters"][0]["state"] == "ready")
        server.api.post("/api/v1/models?replace=true", json=config | {"min_replicas": 0, "idle_timeout": "1s"})
        until(lambda: server.engines("napper", "sleeping"))
        expect(operator("devices").page.get_by_text("napper sleeping in 2 GiB of host memory")).to_be_visible()
        adapter = operator("models").card("napper").get_by_role("row").filter(has_text="napper-sql")
        expect(adapter).to_contain_text("search")
    finally:
        server.api.delete("/api/v1/models/napper").raise_for_status()
    until(lambda: all(e["model"] != "napper" for device in server.devices() for e in device["engines"]))
