"""A tenant finds out why a request was slow or refused, and whose usage was whose."""

from playwright.sync_api import expect

MARKUP = "<img src=x>"


def test_a_tenant_finds_a_request_and_sees_where_its_time_went(console, tenant):
    tenant.chat("chat", user=MARKUP, tags=["eval"]).raise_for_status()
    tenant.chat("gone")
    console.sign_in(tenant.key, "requests")
    expect(console.row("gone")).to_contain_text("404 model_not_found")
    console.page.get_by_label("Outcome").select_option("completed")
    console.press("Find")
    expect(console.row("gone")).to_have_count(0)

    console.page.reload()
    console.row("completed").get_by_role("link").click()
    (record,) = tenant.http.get("/api/v1/requests?outcome=completed").json()["data"]
    expect(console.stat("First token")).to_have_text(f"{record['first_token_s']:.2f} s")
    expect(console.card("Details")).to_contain_text(MARKUP)
    expect(console.card("Attempts")).to_contain_text(record["replicas"][0])


def test_usage_is_shown_by_user_and_by_the_tags_of_a_key(console, server, tenant):
    console.sign_in(tenant.key, "keys").press("New key")
    console.submit("Make the key", name="app", tags="prod, web")
    secret = console.dialog.locator("code").inner_text()
    console.submit("Done")
    expect(console.row("app")).to_contain_text("prod, web")
    body = {"model": "chat", "prompt": "Hello", "max_tokens": 1, "user": "ann"}
    server.http(secret).post("/v1/completions", json=body).raise_for_status()
    tenant.chat("chat").raise_for_status()

    for by, names in {"user": {"ann", "No user"}, "tag": {"prod", "web", "No tag"}}.items():
        assert set(console.go(f"usage?by={by}").page.locator("td:first-child").all_inner_texts()) == names
