"""Completes /openapi.json with what FastAPI does not see: refusals, and the routes of runs, which go past it."""

from datetime import date, datetime
from typing import get_args

from fastapi import FastAPI
from pydantic import BaseModel, Field
from pydantic.json_schema import models_json_schema

from cluster.common.chunks import Json
from cluster.protocol.booking import OverflowReason
from serve_app.api.protocol import RunRoute
from serve_app.api.registry import PROTOCOLS

_PLACE = "#/components/schemas/{model}"


class Error(BaseModel):
    message: str
    type: str
    param: str | None
    code: str = Field(description="Stable, unlike the message. The reference lists them")
    next_available: datetime | None = Field(default=None, description="When a booking that was refused would fit")
    conflicts: list[date] = Field(default=[], description="The days of a series that do not fit")
    max_model_len: int | None = Field(default=None, description="The context that a prompt did not fit")
    prompt_tokens: int | None = Field(default=None, description="The least length of a prompt that did not fit")
    provider_code: str | None = Field(default=None, description="The code that the model's provider gave")
    status: int | None = Field(default=None, description="In a stream, the HTTP status that it would have had")


class ErrorAnswer(BaseModel):
    error: Error


_REFUSALS_OF_ANY = {
    400: "The request is wrong as written",
    401: "The key is missing, wrong, expired or revoked",
    403: "The key may not do this",
    404: "There is no such thing, or it is not the caller's",
    413: "The body is past its limit",
    415: "The body's Content-Encoding is not known",
    500: "Slotbook failed unexpectedly",
    503: "It cannot be done now. See Retry-After",
}
_REFUSALS_OF_CHANGES = {409: "It clashes with something that exists", 429: "Money or a rate limit does not allow it"}
_REFUSALS_OF_RUNS = {
    408: "The client's own deadline has passed",
    409: "The booking that it names is not active",
    429: "Money or a rate limit does not allow it, or no slot came free",
    502: "The replica broke while answering",
}

_RUN_HEADERS = {
    "x-slotbook-timeout": ("Shortens its deadline: seconds, or a duration", {"examples": ["2m"]}),
    "x-slotbook-continuation": ("With `off` it is never paused or continued", {"enum": ["on", "off"]}),
    "x-slotbook-booking": ("The one booking to run under. It is refused unless that is active", {}),
    "x-slotbook-replica": ("With the operator's key, the one replica to use", {}),
}
_ANSWER_HEADERS = {
    "x-request-id": {},
    "x-slotbook-tier": {"enum": ["gpu", "seat", "spot", "batch"]},
    "x-slotbook-replica": {},
    "x-slotbook-gateway": {},
    "x-slotbook-queue-reason": {},
    "x-slotbook-dropped-tools": {},
    "x-slotbook-overflow": {"enum": list(get_args(OverflowReason))},
}


_SCHEMAS: dict[str, Json] = {}
"""The schema of each version. Every gateway in a process has the same routes, so they share one."""


def complete(api: FastAPI) -> None:
    """Generates the schema before the gateway serves, since that takes long enough to stall its streams."""
    if api.version not in _SCHEMAS:
        _SCHEMAS[api.version] = _completed(api.openapi())
    api.openapi = lambda: _SCHEMAS[api.version]  # type: ignore[method-assign]


def _completed(schema: Json) -> Json:
    paths, components = schema["paths"], schema["components"]["schemas"]
    models: list[type[BaseModel]] = [ErrorAnswer]
    for protocol in PROTOCOLS:
        for route in protocol.run_routes:
            paths[route.path] = {"post": _run_operation(route)}
            models += filter(None, (route.request, route.answer, route.event, route.error))
    for path, operations in paths.items():
        for method, operation in operations.items():
            operation["responses"].pop("422", None)  # FastAPI's own refusal is sent as a 400.
            for status, meaning in sorted(_refusals(method, path).items()):
                operation["responses"].setdefault(str(status), {"description": meaning, "content": _json(ErrorAnswer)})
    _, added = models_json_schema([(model, "validation") for model in models], ref_template=_PLACE)
    for name, definition in added["$defs"].items():
        if components.setdefault(name, definition) != definition:
            raise TypeError(f"Two schemas are named {name}.")
    del components["HTTPValidationError"], components["ValidationError"]
    return schema


def _refusals(method: str, path: str) -> dict[int, str]:
    if path in ("/healthz", "/readyz"):
        return {503: _REFUSALS_OF_ANY[503]}
    return _REFUSALS_OF_ANY if method == "get" else _REFUSALS_OF_ANY | _REFUSALS_OF_CHANGES


def _run_operation(route: RunRoute) -> Json:
    error, refusals = route.error or ErrorAnswer, {**_REFUSALS_OF_ANY, **_REFUSALS_OF_RUNS, **route.own_refusals}
    events = _events(route.event, error) if route.event else {}
    return {
        "tags": ["models"],
        "operationId": route.operation_id,
        "summary": route.operation_id.replace("_", " ").title(),
        "description": "These are the fields that Slotbook checks; the reference lists those passed on.",
        "security": [{"HTTPBearer": []}],
        "parameters": [
            {"name": name, "in": "header", "description": meaning, "schema": {"type": "string", **more}}
            for name, (meaning, more) in _RUN_HEADERS.items()
        ],
        "requestBody": {"required": True, "content": _json(route.request, example=route.example)},
        "responses": {
            "200": {
                "description": "The answer",
                "headers": {name: {"schema": {"type": "string", **more}} for name, more in _ANSWER_HEADERS.items()},
                "content": _json(route.answer) | events,
            },
            **{str(status): {"description": why, "content": _json(error)} for status, why in sorted(refusals.items())},
        },
    }


def _json(model: type[BaseModel], **more: Json) -> Json:
    return {"application/json": {"schema": _ref(model), **more}}


def _events(model: type[BaseModel], error: type[BaseModel]) -> Json:
    """Describes a stream by the schema of one of its events."""
    content = {"anyOf": [_ref(model), _ref(error)]}
    as_json = {"type": "string", "contentMediaType": "application/json", "contentSchema": content}
    fields = {"event": {"type": "string"}, "data": {"anyOf": [as_json, {"const": "[DONE]"}]}}
    return {"text/event-stream": {"schema": {"type": "object", "required": ["data"], "properties": fields}}}


def _ref(model: type[BaseModel]) -> Json:
    return {"$ref": _PLACE.format(model=model.__name__)}
