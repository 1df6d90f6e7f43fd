"""Turns a request's body into checked values, within limits that bound the time and memory which that takes."""

import re
from itertools import accumulate
from typing import TypeVar

import orjson
from pydantic import BaseModel, ConfigDict, ValidationError

from cluster.common.chunks import Json
from cluster.common.errors import Invalid, TooLarge
from serve_app.common.errors import invalid_field, invalid_json

_MOST_VALUES = 1_000_000
"""A prompt may be a whole context of token ids."""
_MOST_CONTAINERS = 100_000
_MOST_DEPTH = 128

_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'",[]{}'))
_STRING = re.compile(rb'"[^"]*"')
_BRACKETS = bytes.maketrans(b"{}", b"[]")


class Strict(BaseModel):
    model_config = ConfigDict(strict=True)


Fields = TypeVar("Fields", bound=Strict)


def parse_object(content: bytes) -> Json:
    require_within_limits(content)
    try:
        body = orjson.loads(content)
    except orjson.JSONDecodeError as error:
        raise invalid_json(error) from None
    if not isinstance(body, dict):
        raise Invalid("invalid_json", "The body must be a JSON object.")
    return body


def validate(body: Json, fields: type[Fields]) -> Fields:
    try:
        return fields.model_validate(body)
    except ValidationError as error:
        raise invalid_field(error.errors()[0]) from None


def require_within_limits(content: bytes, most_values: int = _MOST_VALUES) -> None:
    """Counts by the punctuation outside strings, because parsing first would already cost a gigabyte."""
    unescaped = content.replace(b"\\\\", b"").replace(b'\\"', b"")
    punctuation = _STRING.sub(b"", unescaped.translate(_BRACKETS, _NOT_PUNCTUATION).replace(b'""', b""))
    containers = punctuation.count(b"[")
    if containers > _MOST_CONTAINERS:
        raise TooLarge("body_too_large", f"The body has more than the limit of {_MOST_CONTAINERS} objects and lists.")
    if containers > _MOST_DEPTH:
        steps = (1 if bracket == ord("[") else -1 for bracket in punctuation.translate(None, b',"'))
        if max(accumulate(steps)) > _MOST_DEPTH:
            raise Invalid("invalid_json", f"The body is nested too deeply. The limit is {_MOST_DEPTH} levels.")
    if containers + punctuation.count(b",") > most_values:
        raise TooLarge("body_too_large", f"The body has more than the limit of {most_values} values.")
