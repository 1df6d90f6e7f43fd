"""A workspace's definition is refused if it would hand a tenant too much, and a tenant's text stays a value."""

import pytest
from pydantic import ValidationError

from cluster.common.errors import Invalid
from cluster.config.changes import as_written, without_secrets
from cluster.config.schema import Config
from cluster.config.workspaces import WorkspaceConfig, filled
from tests.support.workspaces import RECIPES

SAFE = {"name": "w", "user": "ws-{tenant}", "command": ["run"], "parameters": {"text": {"pattern": ".*"}}}


def test_the_manuals_recipes_are_one_valid_configuration():
    assert [one.name for one in Config(workspaces=list(RECIPES.values())).workspaces] == list(RECIPES)
    with pytest.raises(ValidationError, match="two workspaces"):
        Config(workspaces=[SAFE, SAFE])


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"user": None}, "an account for each tenant"),
        ({"user": "guest"}, "an account for each tenant"),
        ({"user": "guest", "tenants": "a, b"}, "an account for each tenant"),
        ({"isolation": "none"}, "needs tenants"),
        ({"user": "{tenant}{text}"}, "no placeholder but"),
        ({"command": "jupyter lab"}, "a list of arguments"),
        ({"command": ["run", {"port": None}]}, "needs quotes"),
        ({"command": ["run", "{prot}"]}, "unknown placeholder {prot}"),
        ({"stop_command": ["run", "--token={secret}"]}, "in env"),
        ({"command": ["bash", "-lc", "python {text}"]}, "as a program or a script"),
        ({"worker_command": ["{text}"]}, "as a program or a script"),
        ({"parameters": {"port": {"choices": [1]}}}, "cannot have the parameter port"),
        ({"parameters": {"any": {}}}, "either choices or a pattern"),
        ({"parameters": {"any": {"pattern": "("}}}, "no regular expression"),
        ({"parameters": {"any": {"choices": ["a"], "default": "b"}}}, "its default must be one of a"),
    ],
)
def test_a_definition_is_refused(keys, problem):
    assert WorkspaceConfig(**SAFE)
    with pytest.raises(ValidationError, match=problem):
        WorkspaceConfig(**SAFE | keys)


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ({}, "needs the parameter file"),
        ({"file": "a", "other": "b"}, "no parameter 'other'"),
        ({"file": "a", "size": "3"}, "one of 1, 2"),
        ({"file": "a" * 1000 + "!"}, "must match"),
        ({"file": "a\n"}, "one line"),
        ({"file": "-a"}, "a dash"),
    ],
)
def test_a_parameter_is_held_to_its_bounds(given, problem):
    parameters = {"file": {"pattern": "([a-z-]+)+|b"}, "size": {"choices": [1, 2], "default": 1}}
    workspace = WorkspaceConfig(**SAFE | {"parameters": parameters})
    assert workspace.with_defaults({"file": "a"}) == {"file": "a", "size": "1"}
    with pytest.raises(Invalid, match=problem):
        workspace.with_defaults(given)


def test_only_placeholders_are_filled_and_only_once():
    assert filled('{text} {"a": {}} ${HOME} ${text}', {"text": "{secret}"}) == '{secret} {"a": {}} ${HOME} ${text}'


def test_a_reload_does_not_show_a_workspaces_environment():
    written = as_written(Config(workspaces=[SAFE | {"env": {"HF_TOKEN": "hf_private"}}]))
    assert "hf_private" in str(written)
    assert "hf_private" not in str(without_secrets(written))
