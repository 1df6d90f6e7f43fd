"""Reads the manual's recipes for workspaces, and follows a booking's workspace through the API."""

import sys

from ruamel.yaml import YAML

from tests.docs.pages import blocks
from tests.support.locations import ROOT
from tests.support.waiting import until

RECIPES = {
    workspace["name"]: workspace
    for block in blocks(ROOT / "docs/workspaces.md")
    if block.info == "yaml"
    for workspace in YAML(typ="safe").load(block.content)["workspaces"]
}


def as_this_user(workspace, home, **env):
    """A test cannot make accounts, so it runs a recipe as its own user in a home of its own."""
    return workspace | {
        "user": None,
        "isolation": "command",
        "env": workspace.get("env", {}) | {"HOME": str(home)} | env,
    }


def python(name, script, *arguments, **keys):
    return {"name": name, "isolation": "command", "command": [sys.executable, "-c", script, *arguments]} | keys


class Workspace:
    """Books bare GPUs with a workspace."""

    def __init__(self, tenant, name, parameters=None, gpus=1, duration="30m", **fields):
        body = {"kind": "bare", "gpus": gpus, "duration": duration, "workspace": {"name": name}} | fields
        body["workspace"]["parameters"] = parameters or {}
        self.http, self.booking = tenant.http, tenant.http.post("/api/v1/bookings", json=body).raise_for_status().json()
        self.id, self.path = self.booking["id"], f"/api/v1/bookings/{self.booking['id']}/workspace"

    def view(self):
        return self.http.get(self.path).raise_for_status().json()

    def until(self, state):
        return until(lambda: (view := self.view())["state"] == state and view)

    def log(self, **query):
        return self.http.get(f"{self.path}/log", params=query).raise_for_status().json()["text"]

    def until_printed(self, text, **query):
        return until(lambda: text in (log := self.log(**query)) and log)

    def cancel(self):
        self.http.delete(f"/api/v1/bookings/{self.id}").raise_for_status()
