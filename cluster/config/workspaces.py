"""Defines the workspaces that a booking of bare GPUs may start, and fills in their placeholders."""

import re
from collections.abc import Mapping
from itertools import pairwise
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator
from pydantic_core import SchemaError, SchemaValidator, core_schema

from cluster.common.errors import Invalid
from cluster.config.section import ANY_CASE, Section, ShortName, as_list, as_text

PLACEHOLDERS = frozenset(
    ("id", "booking", "tenant", "devices", "gpus", "host", "port", "rank", "nodes", "head_host", "head_port", "secret")
)
LONGEST_VALUE = 1024
_PLACEHOLDER = re.compile(r"(?<!\$)\{([a-z][a-z0-9_]*)\}")
"""JSON and a shell's `${name}` do not match, so they need no escapes."""

_Text = Annotated[str, BeforeValidator(as_text), Field(pattern=r"^[^\x00]*$")]
_Command = Annotated[tuple[_Text, ...], Field(min_length=1)]


def filled(template: str, values: Mapping[str, object]) -> str:
    """Fills in the placeholders in one pass, so that braces in a value stay text."""
    return _PLACEHOLDER.sub(lambda match: str(values[match[1]]), template)


def _placeholders(*templates: str) -> set[str]:
    return {name for template in templates for name in _PLACEHOLDER.findall(template)}


def _matcher(pattern: str) -> SchemaValidator:
    """Uses pydantic's engine, which takes linear time on whatever a tenant sends. Python's does not."""
    return SchemaValidator(core_schema.str_schema(pattern=f"^(?:{pattern})$"))


class WorkspaceParameter(Section):
    """A value that the tenant gives, within the operator's bounds. Without a default it is required."""

    choices: tuple[_Text, ...] = ()
    pattern: str | None = None
    default: _Text | None = None
    description: str | None = None

    @model_validator(mode="after")
    def _bounded(self) -> Self:
        if bool(self.choices) == bool(self.pattern):
            raise ValueError("needs either choices or a pattern, which bound what a tenant may give")
        try:
            _matcher(self.pattern or "")
        except SchemaError:
            raise ValueError("its pattern is no regular expression, or has a lookaround or a backreference") from None
        if self.default is not None and (problem := self.problem(self.default)):
            raise ValueError(f"its default {problem}")
        return self

    def problem(self, value: str) -> str | None:
        """Returns words that say why the value is not allowed, or None if it is."""
        if not self.pattern:
            return None if value in self.choices else f"must be one of {', '.join(self.choices)}"
        if len(value) > LONGEST_VALUE or not value.isprintable():
            return f"must be one line of at most {LONGEST_VALUE} characters"
        if value.startswith("-"):
            return "must not begin with a dash, since it could pass for an option"
        return None if _matcher(self.pattern).isinstance_python(value) else f"must match {self.pattern}"


class WorkspaceConfig(Section):
    """A command that runs on each node of a booking for as long as the booking lasts."""

    name: ShortName
    description: str | None = None
    command: _Command
    worker_command: _Command | None = None
    """The nodes after the first run this in place of `command`."""
    stop_command: _Command | None = None
    """It runs once the workspace's processes have ended, and removes what outlives them, such as a container."""
    env: dict[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], _Text] = Field(default={})
    url: str | None = None
    parameters: dict[Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]*$")], WorkspaceParameter] = Field(default={})
    tenants: Annotated[tuple[_Text, ...], BeforeValidator(as_list)] | None = None
    user: str | None = None
    isolation: Annotated[Literal["user", "command", "none"], ANY_CASE] = "user"
    """Says what keeps a tenant from Slotbook's secrets and from other tenants."""

    @field_validator("command", "worker_command", "stop_command", mode="before")
    @classmethod
    def _not_a_line(cls, command: object) -> object:
        if isinstance(command, str):
            raise ValueError('should be a list of arguments, such as [jupyter, lab, "--port={port}"]')
        if isinstance(command, list) and any(isinstance(argument, dict) for argument in command):
            raise ValueError('needs quotes around an argument that begins with a brace, as in "{port}"')
        return command

    @model_validator(mode="after")
    def _is_isolated(self) -> Self:
        is_for_one = self.tenants is not None and len(self.tenants) <= 1
        if self.isolation == "user" and not (self.user and (is_for_one or "{tenant}" in self.user)):
            raise ValueError(
                'needs an account for each tenant, as in user: "ws-{tenant}", or a tenant could read the secrets of '
                "Slotbook or of other tenants. If its command starts a container, write isolation: command"
            )
        if self.isolation == "none" and self.tenants is None:
            raise ValueError("needs tenants, since with isolation: none they can do all that an operator can")
        return self

    @model_validator(mode="after")
    def _placeholders_are_safe(self) -> Self:
        commands = list(filter(None, (self.command, self.worker_command, self.stop_command)))
        arguments = [argument for command in commands for argument in command]
        if taken := PLACEHOLDERS & self.parameters.keys():
            raise ValueError(f"cannot have the parameter {min(taken)}, since Slotbook fills in that placeholder")
        known = PLACEHOLDERS | self.parameters.keys()
        if unknown := _placeholders(*arguments, *self.env.values(), self.url or "") - known:
            raise ValueError(f"has the unknown placeholder {{{min(unknown)}}}. There are {', '.join(sorted(known))}")
        if _placeholders(self.user or "") - {"tenant"}:
            raise ValueError("can have no placeholder but {tenant} in its user")
        if "secret" in _placeholders(*arguments):
            raise ValueError("must pass {secret} in env, since every user of a node can read a command's arguments")
        scripts = [script for flag, script in pairwise(arguments) if re.fullmatch(r"-[a-z]*c", flag)]
        free = {name for name, parameter in self.parameters.items() if parameter.pattern}
        if run := free & _placeholders(*scripts, *(command[0] for command in commands)):
            raise ValueError(
                f"would run a tenant's text {{{min(run)}}} as a program or a script. Pass it as an argument, or in env"
            )
        return self

    def is_open_to(self, tenant: str) -> bool:
        return self.tenants is None or tenant in self.tenants

    def with_defaults(self, given: Mapping[str, str]) -> dict[str, str]:
        """Returns a value for each parameter, or refuses the tenant's."""
        if unknown := given.keys() - self.parameters.keys():
            takes = ", ".join(self.parameters) or "none"
            raise _invalid(f"Workspace {self.name} has no parameter {min(unknown)!r:.70}. It takes {takes}.")
        values = {}
        for name, parameter in self.parameters.items():
            if (value := given.get(name, parameter.default)) is None:
                raise _invalid(f"Workspace {self.name} needs the parameter {name}.")
            if problem := parameter.problem(value):
                raise _invalid(f"The parameter {name} {problem}.")
            values[name] = value
        return values


def _invalid(message: str) -> Invalid:
    return Invalid("invalid_value", message, param="parameters")
