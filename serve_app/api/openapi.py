"""Completes /openapi.json with what FastAPI does not see: refusals, and the runs that go past it."""

from datetime import date, datetime
from typing import NamedTuple

from fastapi import FastAPI
from pydantic import BaseModel, Field
from pydantic.json_schema import models_json_schema

from cluster.common.chunks import Json
from serve_app.api.openai import shapes
from serve_app.api.responses.translation import ResponseRequest
from serve_app.pipeline.embedding import EmbeddingRequest
from serve_app.pipeline.request_schema import ChatRequest, CompletionRequest

_PLACE = "#/components/schemas/{model}"


class Error(BaseModel):
    message: str
    type: str
    param: str | None
    code: str = Field(description="Stable, unlike the message. The reference lists them")
    next_available: datetime | None = Field(default=None, description="When a booking that was refused would fit")
    conflicts: list[date] = Field(default=[], description="The days of a series that do not fit")


class ErrorAnswer(BaseModel):
    error: Error


class _Run(NamedTuple):
    name: str
    request: type[BaseModel]
    answer: type[BaseModel]
    example: Json


_ASKED = {"model": "smol", "max_tokens": 16}
_HI = [{"role": "user", "content": "Hi"}]
_RUNS = {
    "/v1/chat/completions": _Run(
        "create_chat_completion", ChatRequest, shapes.ChatCompletion, _ASKED | {"messages": _HI}
    ),
    "/v1/completions": _Run("create_completion", CompletionRequest, shapes.Completion, _ASKED | {"prompt": "Hi"}),
    "/v1/embeddings": _Run(
        "create_embeddings", EmbeddingRequest, shapes.Embeddings, {"model": "minilm", "input": "Hi"}
    ),
    "/v1/responses": _Run("create_response", ResponseRequest, shapes.Response, {"model": "smol", "input": "Hi"}),
}
_EVENTS: dict[type[BaseModel], type[BaseModel]] = {
    shapes.ChatCompletion: shapes.ChatChunk,
    shapes.Completion: shapes.CompletionChunk,
    shapes.Response: shapes.ResponseEvent,
}
"""What is streamed in place of each answer."""
_UNTYPED: dict[tuple[str, str], type[BaseModel]] = {
    ("get", "/v1/models"): shapes.ModelList,
    ("get", "/v1/models/{model}"): shapes.Model,
    ("get", "/v1/responses/{id}"): shapes.Response,
    ("post", "/v1/responses/{id}/cancel"): shapes.Response,
    ("delete", "/v1/responses/{id}"): shapes.DeletedResponse,
}

_OF_ANY = {
    400: "The request is wrong as written",
    401: "The key is missing, wrong, expired or revoked",
    403: "The key may not do this",
    404: "There is no such thing, or it is not the caller's",
    413: "The body is past its limit",
    500: "Slotbook failed unexpectedly",
    503: "It cannot be done now. See Retry-After",
}
_OF_CHANGES = {409: "It clashes with something that exists", 429: "Money or a rate limit does not allow it"}
_OF_RUNS = {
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
    "x-slotbook-tier": {"enum": ["gpu", "seat", "spot"]},
    "x-slotbook-replica": {},
    "x-slotbook-gateway": {},
    "x-slotbook-queue-reason": {},
}


_SCHEMAS: dict[str, Json] = {}
"""By version. Every gateway in a process has the same routes, so they share one."""


def complete(api: FastAPI) -> None:
    """Generates the schema before the gateway serves, since that takes long enough to stall its streams."""
    if api.version not in _SCHEMAS:
        _SCHEMAS[api.version] = _completed(api.openapi())
    api.openapi = lambda: _SCHEMAS[api.version]  # type: ignore[method-assign]


def _completed(schema: Json) -> Json:
    paths, components = schema["paths"], schema["components"]["schemas"]
    for path, run in _RUNS.items():
        paths[path] = {"post": _run_operation(run)}
    for (method, path), answer in _UNTYPED.items():
        paths[path][method]["responses"]["200"]["content"] = _json(answer)
    for path, operations in paths.items():
        for method, operation in operations.items():
            operation["responses"].pop("422", None)  # FastAPI's own refusal is sent as a 400
            for status, meaning in sorted(_refusals(method, path).items()):
                operation["responses"].setdefault(str(status), {"description": meaning, "content": _json(ErrorAnswer)})
    models: list[type[BaseModel]] = [ErrorAnswer, *_UNTYPED.values(), *_EVENTS.values()]
    models += [model for run in _RUNS.values() for model in (run.request, run.answer)]
    _, added = models_json_schema([(model, "validation") for model in models], ref_template=_PLACE)
    if clashes := components.keys() & added["$defs"].keys():
        raise TypeError(f"Two schemas are named {min(clashes)}.")
    components |= added["$defs"]
    del components["HTTPValidationError"], components["ValidationError"]
    return schema


def _refusals(method: str, path: str) -> dict[int, str]:
    if path in ("/healthz", "/readyz"):
        return {503: _OF_ANY[503]}
    return _OF_ANY | (_OF_RUNS if path in _RUNS else {} if method == "get" else _OF_CHANGES)


def _run_operation(run: _Run) -> Json:
    events = _events(_EVENTS[run.answer]) if run.answer in _EVENTS else {}
    return {
        "tags": ["models"],
        "operationId": run.name,
        "summary": run.name.replace("_", " ").title(),
        "description": "As OpenAI's. These are the fields that Slotbook checks; the reference lists those passed on.",
        "security": [{"HTTPBearer": []}],
        "parameters": [
            {"name": name, "in": "header", "description": meaning, "schema": {"type": "string", **more}}
            for name, (meaning, more) in _RUN_HEADERS.items()
        ],
        "requestBody": {"required": True, "content": _json(run.request, example=run.example)},
        "responses": {
            "200": {
                "description": "The answer",
                "headers": {name: {"schema": {"type": "string", **more}} for name, more in _ANSWER_HEADERS.items()},
                "content": _json(run.answer) | events,
            }
        },
    }


def _json(model: type[BaseModel], **more: Json) -> Json:
    return {"application/json": {"schema": _ref(model), **more}}


def _events(model: type[BaseModel]) -> Json:
    """The schema is of one event."""
    content = {"anyOf": [_ref(model), _ref(ErrorAnswer)]}
    as_json = {"type": "string", "contentMediaType": "application/json", "contentSchema": content}
    fields = {"event": {"type": "string"}, "data": {"anyOf": [as_json, {"const": "[DONE]"}]}}
    return {"text/event-stream": {"schema": {"type": "object", "required": ["data"], "properties": fields}}}


def _ref(model: type[BaseModel]) -> Json:
    return {"$ref": _PLACE.format(model=model.__name__)}
