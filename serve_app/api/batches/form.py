"""Reads the form of an upload as it arrives, and keeps none of its file in memory."""

from collections.abc import AsyncIterable, Callable
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from cluster.common.errors import Invalid
from serve_app.common.errors import invalid_field

FORM_BYTES = 16 * 1024
"""Everything in a form but its file may take this much."""
ExpirySeconds = Annotated[int, Field(ge=3600, le=30 * 24 * 3600)]


class UploadForm(BaseModel):
    model_config = ConfigDict(extra="forbid")

    file: str = Field(max_length=255, description="JSON Lines", json_schema_extra={"format": "binary"})
    """The file's name stands in for its content."""
    purpose: Literal["batch"]
    anchor: Literal["created_at"] = Field(default="created_at", alias="expires_after[anchor]")
    seconds: ExpirySeconds | None = Field(default=None, alias="expires_after[seconds]")


async def read_form(content_type: str, body: AsyncIterable[bytes], write: Callable[[bytes], None]) -> UploadForm:
    """Hands the file's content to `write`, and returns the other fields."""
    kind, options = parse_options_header(content_type)
    if kind.lower() != b"multipart/form-data" or b"boundary" not in options:
        raise _malformed("send multipart/form-data, with the fields file and purpose")
    try:
        reader = _FormReader(options[b"boundary"], write)
        async for chunk in body:
            reader.feed(chunk)
    except FormParserError:
        raise _malformed("it is not valid multipart/form-data") from None
    if not reader.has_ended:
        raise _malformed("it ends before its last boundary")
    try:
        return UploadForm.model_validate({name: text.decode(errors="replace") for name, text in reader.fields.items()})
    except ValidationError as error:
        problem = error.errors()[0]
        raise invalid_field(problem, problem["loc"]) from None


def _malformed(cause: str) -> Invalid:
    return Invalid("invalid_form", f"The form cannot be read: {cause}.")


class _FormReader:
    def __init__(self, boundary: bytes, write: Callable[[bytes], None]) -> None:
        self.fields: dict[str, bytearray] = {}
        self.has_ended = False
        self._write = write
        self._name = ""
        self._other_bytes = 0
        self._header_name, self._header_value = bytearray(), bytearray()
        self._parser = MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, end: self._header_name.extend(data[start:end]),
                "on_header_value": lambda data, start, end: self._header_value.extend(data[start:end]),
                "on_header_end": self._end_header,
                "on_part_begin": lambda: setattr(self, "_name", ""),
                "on_part_data": lambda data, start, end: self._add(data[start:end]),
                "on_end": lambda: setattr(self, "has_ended", True),
            },
        )

    def feed(self, chunk: bytes) -> None:
        self._other_bytes += len(chunk)
        self._parser.write(chunk)
        if self._other_bytes > FORM_BYTES:
            raise _malformed(f"it has more than {FORM_BYTES} bytes outside the field named file")

    def _end_header(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            _, options = parse_options_header(bytes(self._header_value))
            self._name = options.get(b"name", b"").decode(errors="replace")
            if self._name in self.fields:
                raise _malformed("it has a field twice")
            self.fields[self._name] = bytearray(options.get(b"filename", b"upload") if self._name == "file" else b"")
        self._header_name.clear()
        self._header_value.clear()

    def _add(self, data: bytes) -> None:
        if self._name == "file":
            self._other_bytes -= len(data)
            self._write(data)
        else:
            self.fields.setdefault(self._name, bytearray()).extend(data)
