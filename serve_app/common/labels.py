"""Reads a request's labels: the user for whom a tenant's program sent it, and its tags. Usage is grouped by both.

They are taken from wherever OpenAI's, Anthropic's and LiteLLM's clients put them, and are never sent to a replica.
"""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from cluster.common.chunks import Json
from serve_app.common.errors import invalid_value

MOST_TAGS = 10
LONGEST_LABEL_BYTES = 80
_MOST_PARTS = 100
"""A text is split only this often, since it may hold millions of commas."""

_USER_HEADERS = (b"x-slotbook-user", b"x-litellm-customer-id", b"x-litellm-end-user-id")
_TAG_HEADERS = (b"x-slotbook-tags", b"x-litellm-tags")
LABEL_HEADERS = frozenset(_USER_HEADERS + _TAG_HEADERS)
LABEL_FIELDS = frozenset(("user", "safety_identifier", "tags", "metadata", "litellm_metadata"))

_DEVICE = re.compile(r'\{"device_id":"(\w+)"')
"""Claude Code's `user_id` also names its session, and would make each session a user."""


class Labels(NamedTuple):
    user: str = ""
    tags: tuple[str, ...] = ()


NO_LABELS = Labels()


def labels_in_body(body: Json) -> Labels:
    metadata, litellm = _object(body.get("metadata")), _object(body.get("litellm_metadata"))
    users = (body.get("user"), litellm.get("user"), metadata.get("user_id"), body.get("safety_identifier"))
    return _labels(users, (body.get("tags"), metadata.get("tags"), litellm.get("tags")))


def labels_in_headers(headers: Mapping[bytes, bytes]) -> Labels:
    def texts(names: Iterable[bytes]) -> list[str]:
        return [headers.get(name, b"").decode(errors="replace") for name in names]

    return _labels(texts(_USER_HEADERS), texts(_TAG_HEADERS))


def read_tags(texts: Sequence[str]) -> tuple[str, ...]:
    """Returns the tags in order, each once. A comma always separates two, since a header can list them no other way."""
    given = {part.strip() for part in ",".join(texts).split(",", _MOST_PARTS)} - {""}
    if len(given) > MOST_TAGS or any("," in part for part in given):
        raise invalid_value("tags", f"give at most {MOST_TAGS}.")
    return tuple(sorted(set(filter(None, map(as_label, given)))))


def as_label(text: str) -> str:
    """Makes a client's text printable and short. A long one ends in a digest, so that two stay different."""
    encoded = text.strip().encode(errors="replace")
    if len(encoded) > LONGEST_LABEL_BYTES:
        encoded = b"%b~%b" % (encoded[: LONGEST_LABEL_BYTES - 9], hashlib.sha256(encoded).hexdigest()[:8].encode())
    return "".join(char if char.isprintable() else " " for char in encoded.decode(errors="ignore")).strip()


def _labels(users: Iterable[object], tags: Iterable[object]) -> Labels:
    """A value of the wrong type is passed over, since servers that ignore these fields let clients send anything."""
    user = next((str(one) for one in users if type(one) in (str, int) and one != ""), "")
    lists = (one if isinstance(one, list) else [one] for one in tags)
    texts = [str(one) for given in lists for one in given if type(one) in (str, int)]
    return Labels(as_label(device[1] if (device := _DEVICE.match(user)) else user), read_tags(texts))


def _object(value: object) -> Json:
    return value if isinstance(value, dict) else {}
