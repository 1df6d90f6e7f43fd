"""Members use a real gateway, and their teacher the commands."""

import csv
import json
from datetime import timedelta
from uuid import uuid4

import httpx
import pytest
from typer.testing import CliRunner

from cluster.cli.main import app
from cluster.common.clock import utc_now
from cluster.common.paths import Paths
from tests.support.browser import code
from tests.support.builders import gpu
from tests.support.fake_provider import FakeProvider
from tests.support.server import Tenant
from tests.support.standalone import OPERATOR_KEY, Standalone
from tests.support.waiting import until
from tests.support.world import MODELS, PRICES


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, provider = tmp_path_factory.mktemp("members"), FakeProvider()
    models = [MODELS[0], {"name": "chat", "providers": [{"url": provider.url}], "prices": PRICES}]
    with Standalone(Paths(folder, folder / "cache"), [gpu("a")], models=models) as server:
        yield server
    provider.close()


def enrol(server, course, member, **terms):
    added = course.http.post(f"/api/v1/tenants/{course.name}/members", json={"member": member, **terms})
    return Tenant(server, course.name, added.raise_for_status().json()["key"])


def another_key(server, member, **keywords):
    made = member.http.post(f"/api/v1/tenants/{member.name}/keys", json={}, **keywords).raise_for_status()
    return Tenant(server, member.name, made.json()["key"])


def test_rates_and_a_budget_hold_across_a_members_keys_and_bind_nobody_else(server):
    course = server.tenant()
    for name, terms, refusal in [
        ("hurried", {"requests_per_minute": 1}, "rate_limit_exceeded"),
        ("poor", {}, "insufficient_quota"),
    ]:
        member = enrol(server, course, name, **terms)
        member.chat("chat").raise_for_status()
        if not terms:
            spent = f"{member.usage()['charged_nanos'] / 1e9:.9f}"
            course.http.patch(f"/api/v1/tenants/{course.name}/members/POOR", json={"monthly_budget": spent})
        refused = another_key(server, member).chat("chat")
        assert (code(refused)[1], f"{course.name}/{name}" in refused.text) == (refusal, True)
    course.chat("chat").raise_for_status()


def test_no_route_shows_a_member_anything_of_another(server):
    course, now, traces = server.tenant(credit="7654.321"), utc_now(), {}
    members = {name: enrol(server, course, name) for name in ("student001", "student002")}
    for days, (name, member) in enumerate(members.items(), 1):
        sibling = another_key(server, member, headers={"idempotency-key": "the same for both"})
        body, request_id = {"model": "chat", "input": "Hi", "user": f"user-of-{name}"}, str(uuid4())
        run = member.http.post("/v1/responses", json=body, headers={"x-request-id": request_id})
        traces[name] = {
            "member": name,
            "keys": sibling.http.get("/api/v1/sign-in").json()["caller"]["key"],
            "bookings": member.ask_to_book("m", start=(now + timedelta(days)).isoformat()).json()["id"],
            "responses": run.raise_for_status().json()["id"],
            "requests": request_id,
        }
        assert sibling.http.get(f"/v1/responses/{run.json()['id']}").is_success
    until(lambda: len(course.http.get("/api/v1/requests").json()["data"]) == 2)
    window = {"start": now.isoformat(), "end": (now + timedelta(5)).isoformat(), "month": f"{now:%Y-%m}"}
    queries = [{}, {"group_by": "member,key,user", "format": "csv"}, {"starts_before": window["end"]}]

    def everything_shown(who, about):
        """Returns the answers of every route that reads, when they are asked about one member's things."""
        paths = httpx.get(f"{server.url}/openapi.json", trust_env=False).json()["paths"]
        feed = who.http.post(f"/api/v1/tenants/{course.name}/feed").json()["url"]
        answers = [who.http.get(feed)]
        for path in (path for path, methods in paths.items() if "get" in methods and "oidc" not in path):
            own = next((value for kind, value in traces[about].items() if f"/{kind}/" in path), "none")
            fields = {"id": own, "name": course.name, "month": window["month"], "model": "m", "secret": "none"}
            for query in (*queries, {"member": about}, {"key": traces[about]["keys"]}):
                answers.append(who.http.get(path.format(**fields), params=window | query))
        return "".join(answer.text for answer in answers if answer.is_success)

    shown = everything_shown(members["student001"], "student002")
    assert [trace for trace in (*traces["student002"].values(), "7654", "7654320") if trace in shown] == []
    assert [kind for kind, trace in traces["student001"].items() if trace not in shown] == []
    shown = everything_shown(course, "student002")
    assert [kind for kind, trace in traces["student002"].items() if trace not in shown] == []
    assert [who.usage()["requests"] for who in (*members.values(), course)] == [1, 1, 2]
    for kind in ("keys", "bookings"):
        assert members["student001"].http.delete(f"/api/v1/{kind}/{traces['student002'][kind]}").status_code == 404


def test_a_teacher_enrols_a_class_from_the_command_line_and_the_operator_archives_it(server, tmp_path, monkeypatch):
    def run(*arguments, key=OPERATOR_KEY):
        done = CliRunner().invoke(app, arguments, env=server.env(key))
        return done.stdout if done.exit_code == 0 else f"failed: {done.exception}"

    monkeypatch.chdir(tmp_path)
    run("tenant", "create", "cs101")
    settings = ("models=m,chat", "keep_in_cluster=no", "cost_centre=0042", "weight=2", "longest_booking=2 hours")
    assert run("tenant", "set", "cs101", *settings).endswith(
        "models: m, chat\ncost_centre: 0042\nlongest_booking: 2h\n"
    )
    assert "keep_in_cluster" in run("tenant", "set", "cs101", "keep_in_cluster=perhaps")
    teacher = run("member", "add", "cs101", "teacher001", "--role", "Admin").strip()
    grades = ",9.5" * 120  # The file is larger than any other request of the control API may be.
    rows = [f"Login,Name{grades}", *(f"student{n:03},Student {n}{grades}" for n in range(1, 201))]
    (tmp_path / "roster.csv").write_text("\n".join(rows))
    enrolling = ("member", "import", "cs101", "roster.csv", "--budget", "5", "--no-booking")

    assert "To add (200): student001, " in run(*enrolling, "--dry-run", key=teacher)
    assert "exists, so nothing was imported" in run(*enrolling, "--keys", "roster.csv", key=teacher)
    assert "Nothing was done" in run(*enrolling, "--confirm", "stale", key=teacher)
    assert [file.name for file in tmp_path.iterdir()] == ["roster.csv"]
    assert "Saved the new keys in cs101-keys.csv" in run(*enrolling, key=teacher)
    assert run(*enrolling, key=teacher) == "Nothing changed.\n"
    with (file := tmp_path / "cs101-keys.csv").open(encoding="utf-8-sig") as text:
        keys = {row["member"]: row["key"] for row in csv.DictReader(text)}
    assert (len(keys), file.stat().st_mode & 0o777) == (200, 0o600)

    student = Tenant(server, "cs101", keys["student001"])
    student.chat("chat").raise_for_status()
    assert code(student.ask_to_book("m")) == (403, "booking_not_allowed")
    run("member", "set", "cs101", "student001", "--booking", "--budget", "none", key=teacher)
    (shown,) = json.loads(run("member", "list", "--json", key=student.key))["data"]
    assert (shown["name"], shown["may_book"], shown["monthly_budget_nanos"]) == ("Student 1", True, None)
    assert "removed" in run("member", "remove", "cs101", "student002", key=teacher)

    assert "members 200, keys 200" in run("tenant", "archive", "cs101", "--dry-run")
    assert "archived" in run("tenant", "archive", "cs101")
    assert code(student.chat("chat")) == (401, "invalid_api_key")
    assert "student001" in run("usage", "--tenant", "cs101", "--by", "member")
