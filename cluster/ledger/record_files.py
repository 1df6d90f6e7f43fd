"""A record's file is two lines of JSON: a header with the format and the SHA-256 of the second line, and the record.

These functions read what they need from a file without parsing its events.
"""

import hashlib
import re
from contextlib import suppress

import orjson

FORMAT = 1
_PREVIOUS = re.compile(rb'"previous": ?(?:"(\w+)"|null)')
_WRITER = re.compile(rb'"writer": ?"(\w+)"')


def wrap(body: bytes, known_as: str | None = None, *, is_summed: bool = False) -> tuple[bytes, str]:
    """Returns a file's content and its checksum. A rewritten record keeps the one by which the next record knows it."""
    header = {"format": FORMAT, "sha256": (checksum := hashlib.sha256(body).hexdigest())}
    if known_as and known_as != checksum:
        header["replaces"] = checksum = known_as
    if is_summed:
        header["summed"] = True
    return b"%b\n%b\n" % (orjson.dumps(header), body), checksum


def is_whole(content: bytes) -> bool:
    return _known_as(content) is not None


def is_summed(content: bytes) -> bool:
    return b'"summed":true}\n' in content[:200]


def is_same(one: bytes, other: bytes) -> bool:
    """Says whether two files are the same record, of which either may have its runs summed."""
    if one == other:
        return True
    # A repaired record keeps the checksum too, and only its writer tells it apart.
    is_original = writer_of(one) == writer_of(other) and _known_as(one) == _known_as(other) is not None
    return is_original and (is_summed(one) or is_summed(other))


def previous_of(body: bytes) -> str | None:
    found = _PREVIOUS.search(body)
    return found[1].decode() if found and found[1] else None


def writer_of(content: bytes) -> str:
    return found[1].decode() if (found := _WRITER.search(content, 0, 400)) else ""


def _known_as(content: bytes) -> str | None:
    first_line, _, body = content.partition(b"\n")
    with suppress(ValueError, KeyError, TypeError):
        if (header := orjson.loads(first_line))["sha256"] == hashlib.sha256(body[:-1]).hexdigest():
            return str(header.get("replaces", header["sha256"]))
    return None
