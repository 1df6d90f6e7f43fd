"""LiteLLM's configuration, teams and keys become Slotbook's, and clients go on with their names and secrets."""

import json
import re
from base64 import b64encode
from contextlib import closing

import pytest
from typer.testing import CliRunner

from cluster.cli.main import app
from cluster.config.file import load_config
from cluster.protocol.callers import sha256
from tests.support.builders import gpu
from tests.support.fake_provider import FakeProvider
from tests.support.server import HI
from tests.support.standalone import Standalone

CONFIG = """
include: [more.yaml]
x-own: &own {api_base: os.environ/OWN_URL, input_cost_per_token: 2e-7, output_cost_per_token: 0.0000006}
credential_list: [{credential_name: own, credential_values: {api_base: "${OWN_URL}", api_key: sk-in-clear-1}}]
model_list:
  - model_name: qwen
    litellm_params: {<<: *own, model: hosted_vllm/Qwen/Qwen3, api_key: EMPTY, max_parallel_requests: 8, temperature: 0}
    model_info: {max_input_tokens: 32768, access_groups: [small]}
  - {model_name: "spare/*", litellm_params: {model: "openai/*", litellm_credential_name: own}}
  - {model_name: titan, litellm_params: {model: bedrock/titan, aws_secret_access_key: sk-in-clear-2}}
  - {model_name: leaky, litellm_params: {model: openai/x, api_base: "http://me:sk-in-clear-3@127.0.0.1/v1"}}
general_settings: {master_key: sk-in-clear-4}
router_settings:
  model_group_alias: {default: qwen, gone: titan}
  fallbacks: [{default: [titan, spare/big]}]
  content_policy_fallbacks: [{qwen: [spare/big]}]
"""
MORE = """
include: config.yaml
model_list: [{model_name: Text Embedder, litellm_params: {model: openai/e5, api_base: os.environ/OWN_URL}}]
"""


def run(*arguments, env=None):
    done = CliRunner().invoke(app, ["import", *map(str, arguments)], env=env)
    return done.exit_code == 0, done.output + str(done.exception or "")


def converted(folder, config, *arguments):
    (folder / "config.yaml").write_text(config if isinstance(config, str) else json.dumps(config))
    is_done, said = run("litellm", folder / "config.yaml", "--json", *arguments, env={"OPENAI_API_BASE": None})
    assert is_done, said
    return {model["name"]: model for model in json.loads(said)["config"]["models"]}


def entry(name, model, **params):
    return {"model_name": name, "litellm_params": {"model": model, **params}}


@pytest.fixture
def provider():
    with closing(FakeProvider()) as running:
        yield running


@pytest.fixture
def imported(tmp_path, provider):
    (tmp_path / "config.yaml").write_text(CONFIG)
    (tmp_path / "more.yaml").write_text(MORE)
    env = {"OWN_URL": provider.url, "OPENAI_API_KEY": None}
    is_done, said = run("litellm", tmp_path / "config.yaml", "-o", tmp_path / "out.yaml", env=env)
    assert is_done, said
    return said


@pytest.fixture
def server(tmp_path, paths, imported, monkeypatch):
    monkeypatch.setenv(re.search(r"IMPORTED_KEY_\w+", imported)[0], "sk-in-clear-1")
    with Standalone(paths, [gpu("gpu-0")], models=load_config(tmp_path / "out.yaml").models) as running:
        yield running


def test_the_configuration_has_no_secret_lists_what_it_lacks_and_serves(tmp_path, imported, server, provider):
    qwen, embedder, spare = server.config.models
    assert "sk-in-clear" not in imported + (tmp_path / "out.yaml").read_text()
    assert (qwen.aliases, qwen.fallbacks, qwen.context) == (("default",), ("spare/big",), 32768)
    assert (str(qwen.prices.input_mtok), str(qwen.prices.output_mtok)) == ("0.2", "0.6")
    (own,) = qwen.providers
    assert (own.served_name, own.dialect, own.slots, own.api_key_env, own.cost) == ("Qwen/Qwen3", "vllm", 8, None, None)
    assert (embedder.name, embedder.task, spare.providers[0].served_name) == ("Text-Embedder", "embed", "big")
    for lacking in ("titan:", "leaky:", "gone:", "spare/*:", "temperature", "master_key", "content_policy_fallbacks"):
        assert lacking in imported

    tenant = server.tenant()
    assert [tenant.chat(name).json()["model"] for name in ("default", "spare/big")] == ["default", "spare/big"]
    sent = [(body["model"], headers["authorization"]) for headers, body in provider.received]
    assert sent == [("Qwen/Qwen3", None), ("big", "Bearer sk-in-clear-1")]


def test_hosted_providers_get_their_addresses_keys_and_costs(tmp_path):
    prices = {"gpt-4o": {"input_cost_per_token": 2.5e-6, "output_cost_per_token": 1e-5, "max_input_tokens": 128_000}}
    (tmp_path / "prices.json").write_text(json.dumps(prices))
    azure = {"api_base": "https://own.openai.azure.com/", "api_version": "2024-10-21", "base_model": "gpt-4o"}
    listed = [entry("big", "azure/prod", order=1, **azure), entry("big", "gpt-4o", order=2), entry("big", "gpt-4o")]
    (big,) = converted(tmp_path, {"data": listed}, "--prices", tmp_path / "prices.json").values()
    cost = {"input_mtok": "2.5", "output_mtok": "10"}
    assert (big["prices"], big["context"]) == (cost, 128_000)
    assert [(one["url"], one["api_key_env"], one["cost"], "overflow_only" in one) for one in big["providers"]] == [
        ("https://own.openai.azure.com", "AZURE_API_KEY", cost, False),
        ("https://api.openai.com/v1", "OPENAI_API_KEY", cost, True),
    ]


def test_each_kind_of_fallback_is_carried_over_where_it_can_stand_in(tmp_path):
    listed = [entry(name, f"groq/{name}") for name in ("a", "b", "long", "embed-1", "embed-2")]
    settings = {"default_fallbacks": ["b"], "context_window_fallbacks": [{"a": ["long"]}]}
    routing = {"fallbacks": [{"long": ["a"]}, {"embed-1": ["embed-2"]}]}
    models = converted(tmp_path, {"model_list": listed, "litellm_settings": settings, "router_settings": routing})
    assert [model.get("fallbacks") for model in models.values()] == [["b", "long"], None, ["a"], None, None]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("model_list:\n  - api_key: sk-in-clear: x\n", "not valid YAML in UTF-8 at line 2"),
        ("sk-in-clear", "holds no configuration"),
        ("model_list: []", "import its /model/info"),
        ("model_list: [7, {model_name: a, litellm_params: [sk-in-clear]}]", "its litellm_params have no model"),
        ("model_list: [{model_name: a, litellm_params: {model: os.environ/UNSET}}]", "needs the variable UNSET"),
        ("model_list: [{model_name: a, litellm_params: {model: gpt-4o, rpm: lots}}]", "rpm should be a number"),
        ("model_list: [{model_name: a, litellm_params: {model: ollama/a, input_cost_per_token: 2000}}]", "too high"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause_and_nothing_is_written(tmp_path, content, cause):
    (tmp_path / "config.yaml").write_text(content)
    is_done, said = run("litellm", tmp_path / "config.yaml", "-o", tmp_path / "out.yaml")
    assert (is_done, cause in said, "sk-in-clear" in said, (tmp_path / "out.yaml").exists()) == (
        False,
        True,
        False,
        False,
    )


def test_an_edited_file_is_never_overwritten(tmp_path, imported, provider):
    again, env = ("litellm", tmp_path / "config.yaml", "-o", tmp_path / "out.yaml"), {"OWN_URL": provider.url}
    assert run(*again, env=env | {"OPENAI_API_KEY": None})[0]
    (tmp_path / "out.yaml").write_text("edited")
    assert (run(*again, env=env)[0], (tmp_path / "out.yaml").read_text()) == (False, "edited")


def key(name, team="t1", **fields):
    return {"token": sha256(f"sk-{name}"), "key_alias": name, "team_id": team, "models": [], "blocked": None, **fields}


def test_keys_keep_their_secrets_and_bounds_and_a_second_import_changes_nothing(tmp_path, server):
    def take_over(*flags):
        (tmp_path / "teams.json").write_text(json.dumps(teams))
        (tmp_path / "keys.json").write_text(json.dumps({"keys": keys, "total_count": 500}))
        files = (tmp_path / "keys.json", tmp_path / "teams.json", "--config", tmp_path / "config.yaml")
        return run("litellm-keys", *files, *flags, env=server.env())

    def status(name, model="qwen"):
        return server.http(f"sk-{name}").post("/v1/chat/completions", json={"model": model, "messages": HI}).status_code

    def changes():
        return server.api.get("/api/v1/audit", params={"limit": 1}).json()["data"]

    ann = {
        "members_with_roles": [{"user_id": "u2", "user_email": "Ann@example.org", "role": "user"}],
        "team_memberships": [{"user_id": "u2", "litellm_budget_table": {"max_budget": 2, "budget_duration": "30d"}}],
    }
    teams = [
        {"team_id": "t1", "team_alias": "Séarch team", "max_budget": 70.0, "budget_duration": "7d", "rpm_limit": 100},
        {"team_id": "t2", "team_alias": "course", "max_budget": 10.0, "spend": 2.5, "models": ["small"], **ann},
        {"team_id": "t3", "blocked": True, "keys": [key("of-blocked", "t3")]},
        {"team_id": "t4", "models": ["titan"], "keys": [key("of-stranded", "t4")]},
    ]
    keys = [
        key("app", rpm_limit=500, litellm_budget_table={"max_budget": 5, "budget_duration": "1mo"}),
        key("wild", models=["spare/*"], expires="2999-01-01T00:00:00", metadata={"tags": ["prod"]}),
        key("student", "t2", models=["all-team-models"], user_id="u2"),
        key("own", None, user_id="u1"),
        key("blocked", blocked=True),
        key("expired", expires="2020-01-01T00:00:00Z"),
        key("stranded", models=["titan"]),
        key("admin", allowed_routes=["management_routes"]),
        key("console", "litellm-dashboard"),
        *(key(f"many-{number}") for number in range(60)),
        key("mistaken", expires="1970-01-01T00:00:00Z", rpm_limit="lots"),
    ]
    before = changes()
    is_done, said = take_over()
    assert (is_done, "mistaken: its rpm_limit should be a number" in said) == (False, True)
    del keys[-1]["rpm_limit"]
    assert ("Keys: 64 would be created" in take_over("--dry-run")[1], changes()) == (True, before)

    is_done, said = take_over()
    assert (is_done, "Tenants: 3 created" in said, "Give every page" in said) == (True, True, True)
    assert {status(name) for name in ("app", "student", "own", "many-59")} == {status("wild", "spare/big")} == {200}
    assert {status("wild"), status("student", "spare/big")} == {403}
    left_out = ("blocked", "expired", "stranded", "admin", "console", "of-blocked", "of-stranded")
    assert {status(name) for name in left_out} == {401}
    tenants = {one["name"]: one for one in server.api.get("/api/v1/tenants").json()["data"]}
    assert tenants["Search-team"]["monthly_budget_nanos"] == 300 * 10**9
    assert 7.49e9 < tenants["course"]["balance_nanos"] < 7.5e9
    made = {one["name"]: one for one in server.api.get("/api/v1/keys").json()["data"]}
    assert (made["app"]["requests_per_minute"], made["app"]["monthly_budget_nanos"]) == (100, 5 * 10**9)
    assert (made["wild"]["tags"], made["student"]["member"]) == (["prod"], "ann@example.org")
    (member,) = server.api.get("/api/v1/tenants/course/members").json()["data"]
    assert (member["role"], member["monthly_budget_nanos"]) == ("member", 2 * 10**9)

    server.api.delete(f"/api/v1/keys/{made['own']['id']}").raise_for_status()
    before = changes()
    assert ("Keys: 0 created, 64 here already" in take_over()[1], changes(), status("own")) == (True, before, 401)
    keys[0]["blocked"] = True
    assert ("app: revoked here" in take_over()[1], status("app")) == (True, 401)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"keys": ["88dc"]}', "return_full_object=true"),
        ('{"error": {}}', "not an answer"),
        ("{}\n{}", "line 2"),
        ('{"keys": [{"token": "sk-\\ud800"}]}', "not valid JSON"),
    ],
)
def test_a_wrong_list_is_refused_with_its_cure(tmp_path, content, cause):
    (tmp_path / "keys.json").write_text(content)
    is_done, said = run("litellm-keys", tmp_path / "keys.json")
    assert (is_done, cause in said) == (False, True)


def test_the_api_reads_nothing_of_the_servers_and_names_what_is_wrong(tmp_path, server, monkeypatch):
    def upload(content):
        return {"name": "sent", "content": b64encode(json.dumps(content).encode()).decode()}

    monkeypatch.setenv("OWN_SECRET", "sk-of-the-server")
    listed = [entry("a", "groq/a"), entry("b", "groq/${OWN_SECRET}")]
    config = upload({"model_list": listed, "include": str(tmp_path / "more.yaml")})
    answer = server.api.post("/api/v1/imports/litellm/preview", json={"config": config})
    assert ([one["name"] for one in answer.json()["config"]["models"]], "sk-of" in answer.text) == (["a"], False)
    assert [cause in answer.text for cause in ("needs the variable OWN_SECRET", "include: not carried")] == [True] * 2

    lists = [upload([{"team_id": "t1", "keys": [key("app", metadata={"tags": ["x"]}, max_budget=10**11)]}])]
    refused = server.api.post("/api/v1/imports/litellm-keys", json={"lists": lists})
    assert (refused.status_code, "Mend app: its monthly_budget" in refused.text) == (400, True)
    assert server.api.get("/api/v1/tenants").json()["data"] == []
