"""Reads an answer of embeddings one vector at a time, since parsing a whole one at once can take a second."""

import base64
import re
from array import array

import orjson

from cluster.common.chunks import Json
from cluster.common.errors import Invalid
from serve_app.common.json_output import encode
from serve_app.pipeline.relay import LONGEST_EVENT_BYTES

_VECTOR = re.compile(rb'"embedding"\s*:\s*(\[[^\]]*+\]|"[^"]*+")')


class Vectors:
    """Checks each vector against the request, and raises ValueError for an answer that is not in OpenAI's form."""

    def __init__(self, count: int, dimensions: int | None, *, in_base64: bool) -> None:
        self._count = count
        self._dimensions = dimensions
        self._in_base64 = in_base64
        self._length = 0
        self._vectors: list[bytes] = []
        self._outline = bytearray()
        """The answer so far, with each vector's number in its place."""
        self._unread = b""

    def read(self, data: bytes) -> None:
        unread, end = self._unread + data, 0
        for found in _VECTOR.finditer(unread):
            self._outline += b"%b%d" % (unread[end : found.start(1)], len(self._vectors))
            self._vectors.append(self._checked(orjson.loads(found[1])))
            end = found.end()
        self._unread = unread[end:]
        if len(self._vectors) > self._count or len(self._outline) + len(self._unread) > LONGEST_EVENT_BYTES:
            raise ValueError("The answer is too long.")

    def finish(self) -> tuple[list[Json], Json]:
        """Returns the items of the answer's `data`, in the order of the inputs, and its usage."""
        outline = orjson.loads(self._outline + self._unread)
        indexes = [item.get("index") or 0 for item in outline["data"]]
        places = indexes if any(indexes) else range(len(indexes))  # Some servers do not number their vectors.
        numbers = {place: item["embedding"] for place, item in zip(places, outline["data"], strict=True)}
        if numbers.keys() != set(range(self._count)):
            raise ValueError("The answer has not one vector for each input.")
        vectors = (self._vectors[numbers[index]] for index in range(self._count))
        items = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)]
        return items, usage if isinstance(usage := outline.get("usage"), dict) else {}

    def _checked(self, vector: str | list[float]) -> bytes:
        """Encodes the vector as it was asked for, since many servers know only one form."""
        numbers = array("f", base64.b64decode(vector) if isinstance(vector, str) else vector)
        self._length = self._length or len(numbers)
        if not numbers or len(numbers) != self._length:
            raise ValueError("A vector is empty, or of another length than the first.")
        if self._dimensions not in (None, len(numbers)):
            message = f"dimensions: this model's vectors have {len(numbers)}, and it cannot change that. Leave it out."
            raise Invalid("unsupported_parameter", message, param="dimensions")
        if self._in_base64:
            return encode(base64.b64encode(numbers).decode())
        return encode(numbers.tolist() if isinstance(vector, str) else vector)
