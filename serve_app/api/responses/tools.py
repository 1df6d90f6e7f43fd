"""Translates a request's tools, and its choice among them, into a chat's."""

from typing import Any, Literal

from cluster.common.chunks import Json
from serve_app.api.responses.messages import type_of
from serve_app.common.bodies import StrictModel, validate
from serve_app.common.errors import invalid_value, unsupported


class _FunctionTool(StrictModel):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _AllowedTools(StrictModel):
    mode: Literal["auto", "required"]
    tools: list[Any]


def read_functions(tools: list[Any], at: str) -> list[Json]:
    """Checks the tools, and returns them in the form in which a Response repeats them."""
    return [_function(tool, f"{at}[{index}]").model_dump() for index, tool in enumerate(tools)]


def chat_tools(functions: list[Json], choice: object, parallel: bool | None) -> Json:
    """Returns the chat's fields `tools`, `tool_choice` and `parallel_tool_calls`."""
    functions, choice = _chosen(functions, choice)
    if functions:
        return {"tools": list(map(_chat_tool, functions)), "tool_choice": choice, "parallel_tool_calls": parallel}
    if choice == "required":
        raise invalid_value("tool_choice", "a call is required, but there is no tool to call. Add one, or choose auto.")
    return {}  # A chat is refused if it has the other two fields without tools.


def _function(tool: object, at: str) -> _FunctionTool:
    if (kind := type_of(tool, at)) != "function":
        raise unsupported(f"{at}.type", f"Slotbook has no {kind!r} tools. Offer it as a function, and run it yourself.")
    return validate(tool, _FunctionTool, at)


def _chosen(functions: list[Json], choice: object) -> tuple[list[Json], object]:
    """Returns the functions to show the model, and the chat's `tool_choice`."""
    if not isinstance(choice, dict):
        if choice not in (None, "none", "auto", "required"):
            raise invalid_value("tool_choice", "give none, auto, required or a function.")
        return functions, choice
    offered = {function["name"] for function in functions}
    if choice.get("type") != "allowed_tools":
        return functions, {"type": "function", "function": {"name": _name(choice, offered, "tool_choice")}}
    # Engines lack allowed_tools, so the model is shown only those.
    allowed = validate(choice, _AllowedTools, "tool_choice")
    names = {_name(tool, offered, f"tool_choice.tools[{index}]") for index, tool in enumerate(allowed.tools)}
    return [function for function in functions if function["name"] in names], allowed.mode


def _name(choice: object, offered: set[str], at: str) -> str:
    name = _function(choice, at).name
    if name not in offered:
        raise invalid_value(f"{at}.name", "name one of the functions in tools.")
    return name


def _chat_tool(function: Json) -> Json:
    given = {key: value for key, value in function.items() if key != "type" and value is not None}
    given.setdefault("parameters", {"type": "object", "properties": {}})  # Templates expect parameters.
    return {"type": "function", "function": given}
