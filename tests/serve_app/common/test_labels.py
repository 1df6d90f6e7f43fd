"""Usage is grouped by the user and the tags that clients send, and its totals still add up."""

import csv
import json
import sqlite3

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cluster.common.errors import Invalid
from cluster.control.common import label_bounds, sums
from cluster.protocol.records import UsageRecord
from serve_app.common.labels import LONGEST_LABEL_BYTES, as_label, labels_in_body
from tests.support.builders import gpu, model
from tests.support.server import HI, SLOTBOOK, run_cli
from tests.support.standalone import Standalone


def test_usage_is_grouped_by_the_labels_of_every_protocol(paths):
    priced = model(prices={"input_mtok": "1", "output_mtok": "2"}, min_replicas=1)
    with Standalone(paths, [gpu("gpu-0")], models=[priced]) as server:
        tenant, stranger = server.tenant(), server.tenant()

        def cli(*arguments):
            return run_cli(SLOTBOOK, arguments, server.env(), paths.state, check=True)

        def requests_by(name, **only):
            report = tenant.http.get("/api/v1/usage", params={"group_by": name, **only}).raise_for_status().json()
            return report["requests"], {group["group"][name]: group["requests"] for group in report["groups"]}

        made = cli("key", "create", tenant.name, "--tag", "prod", "--json")
        claude_code = json.dumps({"device_id": "d1", "session_id": "s"}, separators=(",", ":"))
        chat = {"messages": HI, "max_tokens": 2}
        for path, body, headers in (
            ("chat/completions", chat | {"user": "ann", "metadata": {"tags": ["eval", "prod"]}}, {}),
            ("completions", {"prompt": "Hi", "user": "=1+1"}, {"x-litellm-tags": "eval, nightly"}),
            ("messages", chat | {"metadata": {"user_id": claude_code}}, {}),
            ("responses", {"input": "Hi", "max_output_tokens": 16, "safety_identifier": "ann"}, {}),
        ):
            server.http(made["key"]).post(f"/v1/{path}", json=body | {"model": "m"}, headers=headers).raise_for_status()
        tenant.chat("m").raise_for_status()
        stranger.chat("m", user="ann", tags=["eval"]).raise_for_status()

        assert requests_by("user") == (5, {"": 1, "=1+1": 1, "ann": 2, "d1": 1})
        assert requests_by("tag") == (5, {"": 1, "eval": 2, "nightly": 1, "prod": 4})
        assert requests_by("tags") == (5, {"": 1, "eval,nightly,prod": 1, "eval,prod": 1, "prod": 2})
        assert requests_by("user", tag="eval") == (2, {"=1+1": 1, "ann": 1})
        assert requests_by("tag", user="ann") == (2, {"eval": 1, "prod": 2})
        assert requests_by("user", tag="eva") == (0, {})
        rows = list(csv.DictReader(cli("usage", "--tenant", tenant.name, "--by", "user,tags", "--csv").splitlines()))
        assert sum(int(row["charged_nanos"]) for row in rows) == tenant.usage()["charged_nanos"] > 0
        assert "'=1+1" in [row["user"] for row in rows]
        assert "in the total once" in cli("usage", "--by", "tag", "--user", "ann")

        refused = tenant.chat("m", tags=list("abcdefghijk"))
        assert (refused.status_code, refused.json()["error"]["message"]) == (400, "tags: give at most 10.")
        assert server.api.patch(f"/api/v1/keys/{made['id']}", json={"tags": [",".join("abcdefghijk")]}).is_client_error
        assert tenant.http.post(f"/api/v1/tenants/{tenant.name}/keys", json={"tags": []}).json()["tags"] is None
        assert cli("key", "limit", made["id"], "--rpm", "5", "--json")["tags"] == ["prod"]
        assert cli("key", "limit", made["id"], "--tag", "none", "--json")["tags"] is None


@pytest.mark.parametrize("odd", [None, True, 1.5, [], [None, {}], {"tags": {}, "user_id": []}])
def test_values_of_the_wrong_type_are_passed_over(odd):
    assert labels_in_body({"user": odd, "tags": odd, "metadata": odd, "litellm_metadata": odd}) == ("", ())


@pytest.mark.parametrize("tags", ["," * 100 + "a," * 100, ["a"] * 100 + list("bcdefghijkl")])
def test_no_tag_is_dropped_in_silence(tags):
    with pytest.raises(Invalid, match="at most 10"):
        labels_in_body({"tags": tags})


@given(st.text(), st.integers(0, 30))
def test_a_label_is_short_and_printable_and_can_be_asked_for_as_it_is_shown(text, times):
    label = as_label(text * times)
    assert label.isprintable() and len(label.encode()) <= LONGEST_LABEL_BYTES and as_label(label) == label


def test_long_labels_that_begin_alike_stay_apart():
    assert as_label("x" * 200 + "a") != as_label("x" * 200 + "b")


def test_labels_past_a_bound_are_summed_as_others(monkeypatch):
    monkeypatch.setattr(label_bounds, "MOST", {"user": 3, "tag": 2, "combination": 6})
    (db := sqlite3.connect(":memory:")).executescript(sums.SQL + label_bounds.SQL)

    def add(*labels, tenant="acme", day=1):
        fields = {"id": "r", "key": "k", "model": "m", "replica": "m@a", "tier": "spot", "outcome": "completed"}
        fields |= {"tenant": tenant, "at": f"2030-01-0{day}T00:00:00Z", "input_tokens": 1, "output_tokens": 1}
        runs = [UsageRecord(**fields, nanos=7, user=user, tags=tags) for user, *tags in labels]
        sums.add(db, sums.of_runs(list(label_bounds.within_bounds(db, runs))))

    def charged_by(name, **only):
        totals = sums.total(db, sums.USAGE, sums.ReportQuery({"tenant": "acme", "day": "2030-01-01", **only}, [name]))
        return {label: measures["charged_nanos"] // 7 for (label,), measures in totals.items()}

    add(*([f"u{number}"] for number in range(50)))
    add(["u0"], ["u9"], *(["u1", "app", f"job{number}"] for number in range(50)), ["u2", "app"])
    assert charged_by("user") == {"u0": 2, "u1": 51, "u2": 1, "(other)": 49}
    assert charged_by("tags") == {"": 52, "app,job0": 1, "(other),app": 49, "(other)": 1}
    add(["u9"], tenant="beta")
    add(["u9"], day=2)
    assert charged_by("user", tenant="beta") == charged_by("user", day="2030-01-02") == {"u9": 1}
