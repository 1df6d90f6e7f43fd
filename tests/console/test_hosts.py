"""An operator adds a host, is given the command for its machine, and changes and removes it."""

from playwright.sync_api import expect

from cluster.protocol.hosts import HostToken


def test_a_host_is_added_changed_given_a_new_token_and_removed(operator, server):
    def token_shown():
        command = console.page.get_by_role("dialog").locator("code")
        expect(command).to_contain_text("slotbook join")
        token = HostToken.parse(command.inner_text().split()[0].removeprefix("SLOTBOOK_JOIN_TOKEN="))
        console.press("Done")
        return token

    console = operator("hosts")
    console.press("New host")
    console.fill(name="lab-1")
    console.press("Add the host")
    first = token_shown()
    expect(console.row("lab-1")).to_contain_text("Untrusted")
    assert server.api.post("/api/v1/hosts", json={"name": "plain"}).json()["share_percent"] == 70
    server.api.delete("/api/v1/hosts/plain").raise_for_status()
    expect(console.row("lab-1")).to_contain_text("70%")

    console.press("Settings", console.row("lab-1"))
    console.page.get_by_label("Trust it").check()
    console.submit("Save", share_percent="25", gpu_type="RTX 4090")
    expect(console.row("lab-1")).to_contain_text("25%")
    saved = server.api.get("/api/v1/hosts/lab-1").json()
    assert (saved["trusted"], saved["gpu_type"]) == (True, "RTX 4090")

    console.press("New token", console.row("lab-1"))
    console.press("Replace the token")
    assert token_shown().secret != first.secret

    console.press("Remove", console.row("lab-1"))
    expect(console.page.get_by_role("dialog")).to_contain_text("It affects no booking.")
    console.submit("Remove")
    assert server.api.get("/api/v1/hosts").json()["data"] == []
