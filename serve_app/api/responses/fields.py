"""Reads a body one object at a time, so that a refusal names the place as the client wrote it: input[2].content[0]."""

from pydantic import ValidationError

from cluster.common.errors import Invalid
from serve_app.common.bodies import StrictModel, Validated
from serve_app.common.errors import invalid_field


class _TypedObject(StrictModel):
    type: str


def read(fields: type[Validated], value: object, at: str) -> Validated:
    """Checks the object that is at the place `at` in the body."""
    if not isinstance(value, dict):
        raise invalid(at, "give an object.")
    try:
        return fields.model_validate(value)
    except ValidationError as error:
        problem = error.errors()[0]
        raise invalid_field({**problem, "loc": (at, *problem["loc"])}) from None


def type_of(value: object, at: str) -> str:
    """Returns the object's `type`, cut short since refusals quote it."""
    return read(_TypedObject, value, at).type[:64]


def invalid(at: str, cure: str) -> Invalid:
    return Invalid("invalid_value", f"{at}: {cure}", param=at)


def unsupported(at: str, cause_and_cure: str) -> Invalid:
    return Invalid("unsupported_parameter", f"{at}: {cause_and_cure}", param=at)
