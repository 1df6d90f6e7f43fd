"""An operator moves in from LiteLLM and runs a month, with nothing but the commands and OpenAI's client.

The server has no Ray, so that its clock can be moved.
"""

import csv
import json
import os
import shlex
import sys
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from uuid import uuid4

import openai
import pytest

from cluster.common.clock import utc_now
from cluster.config.file import load_config
from cluster.protocol.callers import sha256
from tests.support.builders import gpu
from tests.support.commands import run_forked
from tests.support.fake_provider import FakeProvider
from tests.support.hosted_providers import OpenAi
from tests.support.server import HI
from tests.support.standalone import Standalone
from tests.support.waiting import PATIENCE_S, until

LITELLM = """
model_list:
  - model_name: qwen
    litellm_params:
      model: hosted_vllm/theirs
      api_base: {own}/v1
      input_cost_per_token: 0.001
      output_cost_per_token: 0.002
  - model_name: gpt-4o
    litellm_params:
      model: openai/gpt
      api_base: {hosted}/v1
      api_key: os.environ/HOSTED_KEY
      input_cost_per_token: 0.01
      output_cost_per_token: 0.02
router_settings:
  model_group_alias: {{default: qwen}}
  fallbacks: [{{qwen: [gpt-4o]}}]
general_settings:
  master_key: sk-master-in-clear
"""
OLD_KEY = "sk-from-litellm"
TEAMS = [{"team_id": "t1", "team_alias": "search", "max_budget": 100.0, "budget_duration": "30d"}]
KEYS = {"keys": [{"token": sha256(OLD_KEY), "key_alias": "app", "team_id": "t1"}], "total_count": 1}
ROSTER = "CS 101, spring\r\n\r\nNAME;E-mail\r\n" + "".join(
    f"Student {n};student{n:03}@example.org\r\n" for n in range(200)
)


class Operator:
    def __init__(self, folder):
        self.folder, self.server = folder, None

    def run(self, command, key=None, status=0):
        env = dict(os.environ) if not self.server else self.server.env(key) if key else self.server.env()
        done = run_forked([Path(sys.executable).parent / "slotbook", *shlex.split(command)], env, self.folder)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stderr if status else done.stdout

    def json(self, command, key=None):
        return json.loads(self.run(f"{command} --json", key))

    def is_refused(self, command, cause):
        """Bad input must name its cause, and change nothing."""
        before = self.json("audit")
        assert cause in self.run(command, status=1)
        assert self.json("audit") == before

    def chat(self, model, request_id, key=OLD_KEY):
        client = openai.OpenAI(base_url=f"{self.server.url}/v1", api_key=key, max_retries=0, timeout=PATIENCE_S)
        headers = {"x-request-id": request_id}
        return client.chat.completions.create(model=model, messages=HI, max_tokens=5, extra_headers=headers)

    def charge_of(self, request_id):
        return Decimal(self.json(f"request {request_id}")["charged_nanos"]) / 10**9

    def gateways_day(self):
        """The gateway learns the time from its next heartbeat, and dates even a refusal by it."""
        client, request_id = self.server.http(OLD_KEY), str(uuid4())
        client.post("/v1/chat/completions", json={}, headers={"x-request-id": request_id})
        return client.get(f"/api/v1/requests/{request_id}").json().get("at", "")[:10]

    def set_clock(self, *moment):
        self.server.clock_offset = datetime(*moment, tzinfo=UTC) - utc_now()


def test_import_serve_reprice_lose_a_provider_find_a_slow_request_enrol_and_close(
    paths, tmp_path, monkeypatch, request
):
    own, hosted, op = FakeProvider(), OpenAi(), Operator(tmp_path)
    request.addfinalizer(hosted.close)
    monkeypatch.setenv("HOSTED_KEY", hosted.key)
    (tmp_path / "config.yaml").write_text(LITELLM.format(own=own.url, hosted=hosted.url))
    (tmp_path / "teams.json").write_text(json.dumps(TEAMS))
    (tmp_path / "keys.json").write_text(json.dumps(KEYS))
    (tmp_path / "roster.csv").write_text(ROSTER, encoding="utf-16")

    # The operator imports the configuration, and adds a time zone.
    assert "master_key" in op.run("import litellm config.yaml --output slotbook.yaml --json")
    written = (file := tmp_path / "slotbook.yaml").read_text()
    assert not [secret for secret in (hosted.key, "sk-master-in-clear") if secret in written]
    file.write_text(f"{written}\ninvoices: {{timezone: Europe/Berlin}}\n")
    op.server = Standalone(paths, [gpu("gpu-0")])
    op.server.config, op.server.config_file = load_config(file), file
    op.set_clock(2030, 1, 10)

    with op.server:
        # The old key works under the old names.
        op.run("import litellm-keys teams.json keys.json --config config.yaml")
        op.run("tenant set search cost_centre=4711")
        assert op.chat("default", "first").choices[0].message.content == "Hello"
        assert op.charge_of("first") == 7 * Decimal("0.001") + 2 * Decimal("0.002")

        # A new price applies from then on, and the tenant sees it.
        op.is_refused("model set qwen prices.output_mtok=lots", "output_mtok")
        op.run("model set qwen prices.output_mtok=5000")
        op.chat("qwen", "dearer")
        assert (op.charge_of("first"), op.charge_of("dearer")) == (Decimal("0.011"), Decimal("0.017"))
        assert "5000" in op.run("model", OLD_KEY)

        # The slow request is found, and its time was spent on the replica and not in the queue.
        own.pause_s = 1
        op.chat("qwen", "slow")
        slow = op.json("request slow", OLD_KEY)
        assert slow["id"] in [one["id"] for one in op.json("requests --first-token-after 1s")["data"]]
        assert (slow["first_token_s"] >= 1, slow["queue_reason"], slow["model"]) == (True, "none", "qwen")

        # The provider is lost, so the fallback answers at its own price.
        own.close()
        answer = op.chat("default", "fallen-back")
        assert answer.model == "gpt-4o"
        used = answer.usage
        assert (
            op.charge_of("fallen-back")
            == Decimal("0.01") * used.prompt_tokens + Decimal("0.02") * used.completion_tokens
        )

        # A class is enrolled, and its prompts may not leave for the hosted provider until the operator allows it.
        op.run("tenant create cs101")
        op.run("tenant set cs101 keep_in_cluster=true")
        (tmp_path / "bad.csv").write_text("Email,Budget\nstudent000@example.org,plenty\n")
        op.is_refused("member import cs101 bad.csv", "plenty")
        op.run("member import cs101 roster.csv --budget 5 --no-booking")
        before = op.json("audit")
        op.run("member import cs101 roster.csv --budget 5 --no-booking")
        assert op.json("audit") == before
        keys = [row["key"] for row in csv.DictReader((tmp_path / "cs101-keys.csv").read_text("utf-8-sig").splitlines())]
        assert len(set(keys)) == 200
        with pytest.raises(openai.PermissionDeniedError):
            op.chat("gpt-4o", "kept-in", keys[0])
        op.run("tenant set cs101 keep_in_cluster=false")
        op.chat("gpt-4o", "homework", keys[0])
        assert [op.json("usage", key)["requests"] for key in keys[:2]] == [1, 0]
        op.run("request homework", keys[1], status=1)

        # It is February in Berlin but not yet in UTC. January closes without this request, and never changes.
        op.is_refused("invoice close 2030-01", "2030-01")
        charged = [sum(map(op.charge_of, ["first", "dearer", "slow", "fallen-back"])), op.charge_of("homework")]
        assert all(charged)
        op.set_clock(2030, 1, 31, 23, 30)
        until(lambda: op.gateways_day() == "2030-01-31")
        op.chat("gpt-4o", "february")
        op.run("invoice close 2030-01")
        january = op.run("invoice list --month 2030-01 --csv")
        op.run("invoice adjust search --refund 0.01 --reason 'The lost provider'")
        op.run("tenant archive cs101")
        assert op.run("invoice list --month 2030-01 --csv") == january
        with pytest.raises(openai.AuthenticationError):
            op.chat("gpt-4o", "after-term", keys[0])

        def billed(table, **where):
            rows = csv.DictReader(table.splitlines())
            return sum(Decimal(row["amount"]) for row in rows if where.items() <= row.items())

        assert [billed(january, cost_centre="4711"), billed(january, tenant="cs101")] == charged
        assert billed(op.run("invoice list --month 2030-02 --csv")) == op.charge_of("february") - Decimal("0.01")
    assert "is whole" in op.run(f"ledger verify --state-dir {paths.state}")
