"""An operator converts LiteLLM's configuration in the console, and takes over its teams and keys."""

import json

from playwright.sync_api import expect

from cluster.config.file import load_config
from cluster.protocol.callers import sha256
from tests.support.server import HI

CONFIG = """
model_list:
  - {model_name: qwen, litellm_params: {model: hosted_vllm/q, api_base: "http://127.0.0.1:9", api_key: sk-in-clear}}
  - {model_name: "openai/*", litellm_params: {model: "openai/*"}}
"""


def file(name, text):
    return {"name": name, "mimeType": "text/plain", "buffer": text.encode()}


def test_the_configuration_is_converted_and_the_keys_go_on_working(operator, server):
    console = operator("import")
    console.press("Convert")
    console.dialog.get_by_label("Configuration").set_input_files(file("config.yaml", CONFIG))
    console.submit("Convert", models="openai/gpt-4o,")
    expect(console.dialog).to_contain_text("qwen: its api_key is in the file, and was not copied")
    with console.page.expect_download() as begun:
        console.dialog.get_by_role("link", name="Download YAML").click()
    assert [model.name for model in load_config(begun.value.path()).models] == ["qwen", "openai/gpt-4o"]
    console.press("Done")

    teams = file("teams.json", json.dumps([{"team_id": "t1", "team_alias": "moved-in"}]))
    keys = [{"token": sha256(f"sk-{n}"), "key_alias": f"app{n}", "team_id": "t1", "blocked": n} for n in (0, 1)]
    console.press("Import")
    console.dialog.get_by_label("Lists").set_input_files([teams, file("keys.json", "{")])
    expect(console.dialog.get_by_role("alert")).to_contain_text("keys.json is not valid JSON")
    console.dialog.get_by_label("Lists").set_input_files([teams, file("keys.json", json.dumps({"keys": keys}))])
    expect(console.dialog).to_contain_text("Tenants1 to create, 0 here alreadyKeys1 to create")
    expect(console.dialog).to_contain_text("app1: left out, since it is blocked")
    console.submit("Import")
    answers = [
        server.http(f"sk-{n}").post("/v1/chat/completions", json={"model": "theirs", "messages": HI}) for n in "01"
    ]
    assert [answer.status_code for answer in answers] == [200, 401]
