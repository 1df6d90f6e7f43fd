"""Turns refusals into HTTP answers in OpenAI's shape, so that its clients raise their usual exceptions."""

from collections.abc import Mapping, Sequence
from typing import Any

import orjson
from starlette.responses import Response

from cluster.common import errors
from cluster.common.chunks import Json
from cluster.config.file import dotted

_STATUS_AND_TYPE: dict[type[errors.Refusal], tuple[int, str]] = {
    errors.Invalid: (400, "invalid_request_error"),
    errors.Unauthenticated: (401, "authentication_error"),
    errors.Forbidden: (403, "permission_error"),
    errors.NotFound: (404, "invalid_request_error"),
    errors.Abandoned: (408, "timeout_error"),
    errors.Conflict: (409, "invalid_request_error"),
    errors.TooLarge: (413, "invalid_request_error"),
    errors.UnsupportedEncoding: (415, "invalid_request_error"),
    errors.OutOfFunds: (429, "insufficient_quota"),
    errors.Busy: (429, "rate_limit_error"),
    errors.RateLimited: (429, "rate_limit_error"),
    errors.Refusal: (500, "server_error"),
    errors.ReplicaFailed: (502, "server_error"),
    errors.Unavailable: (503, "server_error"),
}
_HEADERS: dict[type[errors.Refusal], dict[str, str]] = {
    errors.Unauthenticated: {"www-authenticate": "Bearer"},
    errors.Busy: {"retry-after": "1"},
    errors.Unavailable: {"retry-after": "5"},
    # OpenAI's clients retry these statuses unless told not to.
    errors.Abandoned: {"x-should-retry": "false"},
    errors.Conflict: {"x-should-retry": "false"},
    errors.OutOfFunds: {"x-should-retry": "false"},
}
_PLAINER = {"tuple_type": "should be a list"}
"""Plainer words replace pydantic's messages where those speak of Python's types."""

STATUSES = sorted({status for status, _ in _STATUS_AND_TYPE.values()})


def status_of(refusal: errors.Refusal) -> int:
    return _status_and_type(refusal)[0]


def _status_and_type(refusal: errors.Refusal) -> tuple[int, str]:
    """A kind of refusal that is not listed is answered as its nearest base class is."""
    return next(_STATUS_AND_TYPE[kind] for kind in type(refusal).__mro__ if kind in _STATUS_AND_TYPE)


def error_body(refusal: errors.Refusal) -> Json:
    _, kind = _status_and_type(refusal)
    error: Json = {"message": refusal.message, "type": kind, "param": refusal.param, "code": refusal.code}
    details = {"next_available": refusal.next_available, "conflicts": refusal.conflicts, **refusal.details}
    return {"error": error | {name: detail for name, detail in details.items() if detail}}


def error_response(refusal: errors.Refusal, status: int | None = None) -> Response:
    return Response(
        orjson.dumps(error_body(refusal), option=orjson.OPT_UTC_Z),
        status or status_of(refusal),
        {**_HEADERS.get(type(refusal), {}), **refusal.headers},
        media_type="application/json",
    )


def invalid_field(problem: Mapping[str, Any], location: Sequence[str | int]) -> errors.Invalid:
    """Makes a refusal of one of pydantic's errors, and names the field at `location` in it."""
    param = dotted(location).encode(errors="replace").decode()[:200] or None
    message = _PLAINER.get(problem["type"]) or problem["msg"].removeprefix("Value error, ")
    message = message.replace("Tuple", "It").replace(" after validation", "").encode(errors="replace").decode()[:500]
    return errors.Invalid("invalid_value", f"{param or 'The body'}: {message}.", param=param)


def invalid_value(param: str, cure: str) -> errors.Invalid:
    return errors.Invalid("invalid_value", f"{param}: {cure}", param=param)


def unsupported(param: str, cause_and_cure: str) -> errors.Invalid:
    return errors.Invalid("unsupported_parameter", f"{param}: {cause_and_cure}", param=param)


def invalid_json(detail: object) -> errors.Invalid:
    return errors.Invalid("invalid_json", f"The body is not valid JSON: {detail}.")


def unexpected() -> errors.Refusal:
    return errors.Refusal("internal_error", "Slotbook failed unexpectedly. The gateway's log has the cause.")
