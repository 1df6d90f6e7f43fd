"""The Keys page offers what the server allows, and shows what revoking will do."""

from playwright.sync_api import expect

from tests.support.waiting import until


def test_a_key_shows_its_parent_and_own_spending_and_is_offered_only_what_it_may_do(console, server, tenant):
    def make(client, name, **limits):
        return client.post(f"/api/v1/tenants/{tenant.name}/keys", json={"name": name, **limits}).json()["key"]

    def row(name):
        return console.page.get_by_role("row").filter(has=console.page.locator("td:first-child", has_text=name))

    teacher = make(server.api, "teacher", concurrency=5)
    student = make(server.http(teacher), "student")
    make(server.api, "broke", monthly_budget="0")
    server.http(student).post("/v1/completions", json={"model": "chat", "prompt": "Hi", "max_tokens": 99})
    tenant.http.post(f"/api/v1/tenants/{tenant.name}/feed").raise_for_status()
    spent = f"{tenant.usage()['charged_nanos'] / 1e9:.2f}"

    console.sign_in(teacher, "keys")
    expect(row("student")).to_contain_text(f"by teacher{spent}")
    expect(row("teacher")).to_contain_text(f"by the operator0.00{spent} with its keys")
    expect(row("broke")).to_contain_text("no funds")
    expect(console.page.locator("main").get_by_role("button")).to_have_text(["New key", "Revoke", "Revoke"])
    console.press("Sign out")
    console.sign_in(student, "keys")
    expect(console.page.locator("main").get_by_role("button")).to_have_text(["Revoke"])
    expect(row("student").get_by_role("button")).to_be_visible()


def test_revoking_an_operator_shows_the_keys_that_end_and_asks_again_for_a_new_one(operator, server, tenant):
    def make(client, name, role):
        return server.http(client.post("/api/v1/keys", json={"role": role, "name": name}).json()["key"])

    leaver = make(server.api, "on leave", "operator")
    dashboard = make(leaver, "dashboard", "reader")
    leaver.post(f"/api/v1/tenants/{tenant.name}/keys", json={"name": "production"}).raise_for_status()
    console = operator("keys?role=operator")
    console.refusals_expected.add(409)
    ending, staying = (console.dialog.locator(f"strong:text('{title}') + ul li") for title in ("end with", "go on"))
    console.press("Revoke", console.row("on leave"))
    expect(ending).to_have_text(["dashboard (reader), made by on leave"])
    (keep := console.dialog.get_by_role("checkbox")).check()
    expect(staying).to_contain_text(["dashboard", "production"])
    keep.uncheck()
    expect(staying).to_have_count(1)

    spare = make(leaver, "spare", "operator")
    console.press("Revoke", console.dialog)
    expect(console.dialog.get_by_role("alert")).to_contain_text("has changed since it was shown")
    expect(ending).to_contain_text(["dashboard", "spare"])
    console.submit("Revoke")
    until(lambda: {client.get("/api/v1/audit").status_code for client in (leaver, dashboard, spare)} == {401})


def test_limits_that_contradict_each_other_are_refused_in_the_dialog(operator, server):
    server.api.patch("/api/v1/capacity", json={"longest_booking": "300d"}).raise_for_status()
    console = operator("limits")
    console.refusals_expected.add(400)
    console.press("Change", console.row("Shortest booking"))
    console.fill(shortest_booking="301d")
    console.press("Save", console.dialog)
    expect(console.dialog.get_by_role("alert")).to_contain_text("would be longer than the longest, 300d")
    server.api.patch("/api/v1/capacity", json={"longest_booking": None}).raise_for_status()
    expect(console.go("audit").page.locator("tbody tr").first).to_contain_text("longest booking 300d → none")
