"""Reads a body one object at a time, so that a refusal names the place as the client wrote it: input[2].content[0]."""

from pydantic import ValidationError

from cluster.common.errors import Invalid
from serve_app.common.errors import invalid_field
from serve_app.common.json_input import Fields, Strict


class _Typed(Strict):
    type: str


def read(fields: type[Fields], value: object, at: str) -> Fields:
    if not isinstance(value, dict):
        raise invalid(at, "give an object.")
    try:
        return fields.model_validate(value)
    except ValidationError as error:
        problem = error.errors()[0]
        raise invalid_field({**problem, "loc": (at, *problem["loc"])}) from None


def type_of(value: object, at: str) -> str:
    """Cut short, since refusals quote it."""
    return read(_Typed, value, at).type[:64]


def invalid(at: str, cure: str) -> Invalid:
    return Invalid("invalid_value", f"{at}: {cure}", param=at)


def unsupported(at: str, cause_and_cure: str) -> Invalid:
    return Invalid("unsupported_parameter", f"{at}: {cause_and_cure}", param=at)
