"""Every route allows each role what the table here says, and hides one tenant's ids from another."""

from datetime import UTC, datetime, timedelta

import httpx

from serve_app.api.registry import RUN_PATHS

ANYONE, TENANT, EVERY_KEY, OWNER, STAFF = "anyone", "tenant", "every key", "its tenant and staff", "staff"
WHO = {
    "GET /healthz": ANYONE,
    "GET /readyz": ANYONE,
    **{f"{method} /api/v1/sign-in": ANYONE for method in ("GET", "POST", "DELETE")},
    "GET /api/v1/sign-in/oidc": ANYONE,
    "GET /api/v1/sign-in/oidc/callback": ANYONE,
    "GET /api/v1/feeds/{secret}.ics": ANYONE,
    "GET /api/v1/calendar": EVERY_KEY,
    "POST /api/v1/tenants/{name}/feed": OWNER,
    "DELETE /api/v1/tenants/{name}/feed": OWNER,
    "GET /api/v1/audit": STAFF,
    **dict.fromkeys(("GET /api/v1/rentals", "DELETE /api/v1/rentals/{name}"), STAFF),
    "GET /api/v1/cluster": STAFF,
    "GET /metrics": STAFF,
    "GET /v1/models": TENANT,
    "GET /v1/models/{model}": TENANT,
    "POST /v1/chat/completions": TENANT,
    "POST /v1/completions": TENANT,
    "POST /v1/embeddings": TENANT,
    "POST /v1/rerank": TENANT,
    "POST /v2/rerank": TENANT,
    "POST /v1/messages": TENANT,
    "POST /v1/messages/count_tokens": TENANT,
    "POST /v1/responses": TENANT,
    "POST /v1/responses/compact": TENANT,
    "GET /v1/responses/{id}": TENANT,
    "POST /v1/responses/{id}/cancel": TENANT,
    "DELETE /v1/responses/{id}": TENANT,
    **dict.fromkeys(("POST /v1/files", "GET /v1/files", "GET /v1/files/{id}", "GET /v1/files/{id}/content"), TENANT),
    **dict.fromkeys(("DELETE /v1/files/{id}", "POST /v1/batches"), TENANT),
    **dict.fromkeys(("GET /v1/batches", "GET /v1/batches/{id}", "POST /v1/batches/{id}/cancel"), EVERY_KEY),
    "GET /api/v1/availability": EVERY_KEY,
    "GET /api/v1/offers": EVERY_KEY,
    "GET /api/v1/capacity": EVERY_KEY,
    "GET /api/v1/tenants/{name}": OWNER,
    "GET /api/v1/keys": OWNER,
    "GET /api/v1/usage": OWNER,
    "GET /api/v1/requests": OWNER,
    "GET /api/v1/requests/{id}": EVERY_KEY,
    "GET /api/v1/accounts": OWNER,
    "GET /api/v1/months": EVERY_KEY,
    "GET /api/v1/invoices": OWNER,
    "GET /api/v1/tenants/{name}/invoices/{month}": OWNER,
    "POST /api/v1/tenants/{name}/adjustments": STAFF,
    "POST /api/v1/months/{month}/close": STAFF,
    "POST /api/v1/months/{month}/close/preview": STAFF,
    "POST /api/v1/quotes": OWNER,
    "POST /api/v1/bookings": OWNER,
    "GET /api/v1/bookings": OWNER,
    "GET /api/v1/bookings/{id}": OWNER,
    "GET /api/v1/bookings/{id}/statement": OWNER,
    "POST /api/v1/bookings/{id}/extend": OWNER,
    "POST /api/v1/bookings/{id}/extend/preview": OWNER,
    "POST /api/v1/bookings/{id}/cancel/preview": OWNER,
    "DELETE /api/v1/bookings/{id}": OWNER,
    **dict.fromkeys(("POST /api/v1/waitlist", "POST /api/v1/waitlist/preview", "GET /api/v1/waitlist"), OWNER),
    **{f"{method} /api/v1/waitlist/{{id}}": OWNER for method in ("GET", "DELETE")},
    "GET /api/v1/workspaces": EVERY_KEY,
    **{f"{method} /api/v1/bookings/{{id}}/workspace": OWNER for method in ("GET", "PUT", "DELETE")},
    "GET /api/v1/bookings/{id}/workspace/log": OWNER,
    "POST /api/v1/bookings/{id}/workspace/restart": OWNER,
    "DELETE /api/v1/keys/{id}": OWNER,
    "POST /api/v1/keys/{id}/revoke/preview": OWNER,
    "PATCH /api/v1/keys/{id}": STAFF,
    "POST /api/v1/keys": STAFF,
    "GET /api/v1/tenants": STAFF,
    "POST /api/v1/imports": STAFF,
    "POST /api/v1/imports/preview": STAFF,
    "POST /api/v1/imports/litellm/preview": STAFF,
    "POST /api/v1/imports/litellm-keys": STAFF,
    "POST /api/v1/imports/litellm-keys/preview": STAFF,
    "POST /api/v1/tenants": STAFF,
    "PATCH /api/v1/tenants/{name}": STAFF,
    "POST /api/v1/tenants/{name}/credits": STAFF,
    "POST /api/v1/tenants/{name}/keys": OWNER,
    **{f"{method} /api/v1/tenants/{{name}}/members": OWNER for method in ("GET", "POST")},
    **{f"{method} /api/v1/tenants/{{name}}/members/{{member}}": OWNER for method in ("PATCH", "DELETE")},
    "POST /api/v1/tenants/{name}/members/{member}/remove/preview": OWNER,
    "POST /api/v1/tenants/{name}/roster": OWNER,
    "POST /api/v1/tenants/{name}/roster/preview": OWNER,
    "POST /api/v1/tenants/{name}/archive/preview": STAFF,
    **{f"{method} /api/v1/tenants/{{name}}/archive": STAFF for method in ("POST", "DELETE")},
    "PATCH /api/v1/capacity": STAFF,
    "GET /api/v1/earnings": STAFF,
    "GET /api/v1/faults": STAFF,
    "GET /api/v1/delays": STAFF,
    "GET /api/v1/nodes": STAFF,
    "GET /api/v1/nodes/{name}": STAFF,
    "POST /api/v1/nodes/{name}/drain": STAFF,
    "POST /api/v1/nodes/{name}/drain/preview": STAFF,
    "DELETE /api/v1/nodes/{name}/drain": STAFF,
    **{f"{method} /api/v1/hosts": STAFF for method in ("GET", "POST")},
    **{f"{method} /api/v1/hosts/{{name}}": STAFF for method in ("GET", "PATCH", "DELETE")},
    **{f"POST /api/v1/hosts/{{name}}/{action}": STAFF for action in ("token", "removal/preview")},
    "DELETE /api/v1/hosts/{name}/fault": STAFF,
    "GET /api/v1/devices": STAFF,
    "DELETE /api/v1/devices/{id}/quarantine": STAFF,
    "GET /api/v1/maintenance": STAFF,
    "POST /api/v1/maintenance": STAFF,
    "DELETE /api/v1/maintenance/{id}": STAFF,
    "GET /api/v1/config": STAFF,
    "GET /api/v1/tls": STAFF,
    "GET /api/v1/host-accounts": STAFF,
    "GET /api/v1/hosts/{name}/statement": STAFF,
    "POST /api/v1/hosts/{name}/payouts": STAFF,
    "POST /api/v1/hosts/{name}/payouts/{id}/reverse": STAFF,
    "POST /api/v1/config/reload": STAFF,
    "POST /api/v1/config/reload/preview": STAFF,
    "GET /api/v1/provider-keys": STAFF,
    "POST /api/v1/provider-keys/{name}": STAFF,
    "POST /api/v1/provider-keys/{name}/preview": STAFF,
    "DELETE /api/v1/provider-keys/{name}": STAFF,
    "GET /api/v1/models": STAFF,
    "GET /api/v1/models/{name}": STAFF,
    "PATCH /api/v1/models/{name}": STAFF,
    "POST /api/v1/models": STAFF,
    "DELETE /api/v1/models/{name}": STAFF,
    **{f"POST /api/v1/models/{{name}}/{verb}": STAFF for verb in ("pull", "cancel-pull", "load", "unload", "reset")},
}
ALLOWED = {
    ANYONE: {"stranger", "operator", "reader", "owner", "rival"},
    TENANT: {"owner", "rival"},
    EVERY_KEY: {"operator", "reader", "owner", "rival"},
    OWNER: {"operator", "reader", "owner"},
    STAFF: {"operator", "reader"},
}


def test_the_table_has_every_route(server):
    schema = httpx.get(f"{server.url}/openapi.json", trust_env=False).json()
    routes = {f"{method.upper()} {path}" for path, methods in schema["paths"].items() for method in methods}
    assert routes | {f"POST {path}" for path in RUN_PATHS} == WHO.keys()


def test_each_role_may_do_what_the_table_says_and_nothing_else(server, tenant):
    def staff(role):
        return server.http(server.api.post("/api/v1/keys", json={"role": role}).raise_for_status().json()["key"])

    clients = {"stranger": server.http("wrong"), "rival": server.tenant().http, "reader": staff("reader")}
    clients |= {"owner": tenant.http, "operator": staff("operator")}
    later = {"model": "sim", "duration": "1m", "start": (datetime.now(UTC) + timedelta(days=50)).isoformat()}
    booking = tenant.http.post("/api/v1/bookings", json=later).json()["id"]
    entry = tenant.http.post("/api/v1/waitlist", json=later).json()["id"]
    key = server.api.post(f"/api/v1/tenants/{tenant.name}/keys", json={}).json()["id"]
    tenant.http.post(f"/api/v1/tenants/{tenant.name}/members", json={"member": "student001"}).raise_for_status()

    def outcome(route, client):
        """Bodies and other ids are such that what is allowed changes little, or is refused for its content."""
        method, path = route.split()
        subject = {"bookings": booking, "waitlist": entry, "keys": key, "tenants": tenant.name}.get(
            path.split("/")[3] if path.count("/") > 3 else ""
        )
        others = {"model": "sim", "secret": "none", "month": f"{datetime.now(UTC):%Y-%m}", "member": "student001"}
        path = path.format(id=subject or "none", name=subject or "none", **others)
        body = (
            later | {"tenant": tenant.name}
            if path.endswith(("/bookings", "/quotes", "/waitlist", "/waitlist/preview"))
            else {}
        )
        body = {"duration": "1m"} if "/extend" in path else body
        body = {"member": "student001"} if path.endswith("/members") else {"file": ""} if "/roster" in path else body
        body = {"name": "none"} if method == "PUT" else body
        params = {"confirmation": "outdated"} if path.endswith(("/archive", "/student001")) else None
        query = {"tenant": tenant.name, "month": others["month"]} if "{" not in route else params
        answer = client.request(method, path, params=query, json=body)
        is_hidden = answer.status_code == 404 and subject is not None
        assert answer.status_code < 500, answer.text
        return (
            "unknown"
            if answer.status_code == 401
            else "refused"
            if answer.status_code == 403 or is_hidden
            else "allowed"
        )

    def expected(route, role):
        if role in ALLOWED[WHO[route]] and (role != "reader" or route.startswith("GET") or WHO[route] == ANYONE):
            return "allowed"
        return "unknown" if role == "stranger" else "refused"

    found = {(route, role): outcome(route, client) for route in WHO for role, client in clients.items()}
    assert found == {(route, role): expected(route, role) for route, role in found}

    rival = clients["rival"]
    assert rival.get("/api/v1/bookings").json()["data"] == []
    for query, status in [(f"bookings?after={booking}", 404), ("keys?role=operator", 403)]:
        assert rival.get(f"/api/v1/{query}").status_code == status
    assert rival.post("/api/v1/bookings", json=later | {"keys": [key]}).status_code == 404
