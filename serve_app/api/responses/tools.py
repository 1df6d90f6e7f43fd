"""Translates a request's tools into functions, which are the only kind of tool that a chat has.

A namespace's tools get its name before their own. A custom tool becomes a function that takes one text. Any other kind
is hosted by OpenAI or known only to its models, so it is left out, and the client is told.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from cluster.common.chunks import Json
from cluster.protocol.callers import sha256
from serve_app.common.bodies import StrictModel, validate
from serve_app.common.errors import invalid_value, unsupported

CUSTOM_INPUT = "input"
"""The one parameter of the function that stands for a custom tool."""

_LONGEST_NAME = 64
"""Providers refuse a function whose name is longer."""
_KIND = re.compile(r"[a-z0-9_]{1,64}")
"""The kinds that are left out go into a header, so they must be plain words, and few."""
_MOST_DROPPED = 32

Name = Annotated[str, Field(max_length=1024)]


class ToolName(NamedTuple):
    """A tool as its client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class _Tool(StrictModel):
    type: str


class _FunctionTool(_Tool):
    name: Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _PlainText(StrictModel):
    type: Literal["text"]


class _Grammar(StrictModel):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class _CustomTool(_Tool):
    name: Name
    description: str | None = None
    format: _Grammar | _PlainText | None = Field(default=None, discriminator="type")


class _Namespace(_Tool):
    name: Name
    description: str | None = None
    tools: list[Any]


class _ChosenTool(_Tool):
    name: Name
    namespace: Name | None = None


class _AllowedTools(_Tool):
    mode: Literal["auto", "required"] = "auto"
    tools: list[Any]


def function_name(name: str, namespace: str | None) -> str:
    """Returns the name that the model sees. It depends on no other tool, so it is the same in every turn."""
    if not namespace:
        return name
    joined = f"{namespace.rstrip('_')}__{name}"
    return joined if len(joined) <= _LONGEST_NAME else f"t{sha256(joined)[:8]}_{joined[10 - _LONGEST_NAME :]}"


class Tools:
    """The tools of one request, each given with its place in the body."""

    def __init__(self, given: Iterable[tuple[str, object]]) -> None:
        self.dropped: set[str] = set()
        self._functions: dict[str, Json] = {}
        self._names: dict[str, ToolName] = {}
        self.offered = [tool for at, one in given if (tool := self._add(one, at))]
        """The tools that the model is shown, as a Response repeats them."""

    def names(self) -> Mapping[str, ToolName]:
        """Returns the tool for each name that a model may call, which may lack a namespace if it is then unique."""
        bare: dict[str, list[ToolName]] = {}
        for tool in self._names.values():
            bare.setdefault(tool.name, []).append(tool)
        return {name: tool for name, (tool, *others) in bare.items() if not others} | self._names

    def chat_fields(self, choice: object, parallel: bool | None) -> Json:
        """Returns the chat's fields `tools`, `tool_choice` and `parallel_tool_calls`."""
        functions, choice = self._chosen(choice)
        if functions:
            tools = [{"type": "function", "function": function} for function in functions]
            return {"tools": tools, "tool_choice": choice, "parallel_tool_calls": parallel}
        if choice == "required":
            raise invalid_value("tool_choice", "a call is required, but there is no function to call. Add one.")
        return {}  # A chat is refused if it has the other two fields without tools.

    def _add(self, tool: object, at: str, namespace: str | None = None) -> Json | None:
        match validate(tool, _Tool, at).type:
            case "function":
                function = validate(tool, _FunctionTool, at)
                given = vars(function)  # `model_dump` would copy all of the schema.
                fields = {name: value for name, value in given.items() if value is not None and name != "type"}
                fields.setdefault("parameters", {"type": "object", "properties": {}})  # Templates expect parameters.
                self._offer(ToolName(function.name, namespace), fields, at)
                return given
            case "custom":
                custom = validate(tool, _CustomTool, at)
                self._offer(ToolName(custom.name, namespace, is_custom=True), _as_function(custom), at)
                return custom.model_dump(exclude_none=True)
            case "namespace" if namespace is None:
                return self._add_namespace(validate(tool, _Namespace, at), at)
            case kind if namespace is None and _KIND.fullmatch(kind) and len(self.dropped) < _MOST_DROPPED:
                self.dropped.add(kind)
                return None
            case kind:
                raise unsupported(f"{at}.type", f"{kind[:64]!r} is not supported here. Offer it as a function.")

    def _add_namespace(self, namespace: _Namespace, at: str) -> Json:
        tools = [self._add(tool, f"{at}.tools[{index}]", namespace.name) for index, tool in enumerate(namespace.tools)]
        if namespace.description and tools:  # It is said once, since a namespace may hold hundreds of tools.
            first = self._functions[function_name(namespace.tools[0]["name"], namespace.name)]
            first["description"] = (
                f"{namespace.name}: {namespace.description}\n\n{first.get('description', '')}".strip()
            )
        return {"type": "namespace", "name": namespace.name, "description": namespace.description or "", "tools": tools}

    def _offer(self, tool: ToolName, fields: Json, at: str) -> None:
        name = function_name(tool.name, tool.namespace)
        if self._names.setdefault(name, tool) != tool:
            raise invalid_value(f"{at}.name", f"the model would see this and another tool as {name}. Rename one.")
        self._functions[name] = fields | {"name": name}

    def _chosen(self, choice: object) -> tuple[list[Json], object]:
        """Returns the functions to show the model, and the chat's `tool_choice`."""
        functions = list(self._functions.values())
        if not isinstance(choice, dict):
            if choice not in (None, "none", "auto", "required"):
                raise invalid_value("tool_choice", "give none, auto, required or a function.")
            return functions, choice
        names = self.names()
        if choice.get("type") != "allowed_tools":
            return functions, {"type": "function", "function": {"name": _named(choice, names, "tool_choice")}}
        # Engines lack allowed_tools, so the model is shown only those.
        allowed = validate(choice, _AllowedTools, "tool_choice")
        shown, namespaces = set(), set()
        for index, tool in enumerate(allowed.tools):
            if (kind := validate(tool, _Tool, at := f"tool_choice.tools[{index}]").type) == "namespace":
                namespaces.add(validate(tool, _ChosenTool, at).name)
            elif kind not in self.dropped:
                shown.add(_named(tool, names, at))
        shown |= {name for name, tool in self._names.items() if tool.namespace in namespaces}
        return [function for function in functions if function["name"] in shown], allowed.mode


def _named(choice: object, names: Mapping[str, ToolName], at: str) -> str:
    if (kind := validate(choice, _Tool, at).type) not in ("function", "custom"):
        raise unsupported(f"{at}.type", f"Slotbook has no {kind[:64]!r} tools. Choose a function or a custom tool.")
    chosen = validate(choice, _ChosenTool, at)
    if not (tool := names.get(function_name(chosen.name, chosen.namespace))):
        raise invalid_value(f"{at}.name", "name one of the functions in tools.")
    return function_name(tool.name, tool.namespace)


def _as_function(tool: _CustomTool) -> Json:
    """An engine cannot hold one argument to a grammar, so the model is only shown the grammar."""
    described = "The tool's whole input, as plain text."
    if isinstance(grammar := tool.format, _Grammar):
        described += f" It must match this {grammar.syntax} grammar:\n{grammar.definition}"
    properties = {CUSTOM_INPUT: {"type": "string", "description": described}}
    parameters = {"type": "object", "properties": properties, "required": [CUSTOM_INPUT], "additionalProperties": False}
    return tool.model_dump(include={"name", "description"}, exclude_none=True) | {"parameters": parameters}
