"""Some providers refuse a field that Slotbook chose. This finds out which, and writes the request without it.

OpenAI's newer models know only `max_completion_tokens` and take no `temperature`. Older versions of Azure's API know
only `max_tokens`, and no `stream_options`.
"""

import re

from cluster.common.chunks import Json
from cluster.common.errors import Invalid

_OTHER_NAME = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}
_FIELDS = "|".join([*_OTHER_NAME, "temperature", "stream_options"])
_REFUSED = re.compile(
    rf"(?:un(?:supported|known|recognized) [a-z ]{{5,30}}): '?({_FIELDS})\b|\b({_FIELDS})'? is not supported",
    re.IGNORECASE,
)


def refused_field(refusal: Invalid) -> str | None:
    found = _REFUSED.search(refusal.message)
    return found[found.lastindex or 0] if found else None


def leave_out(field: str, body: Json) -> None:
    """Drops the field from a chat, or gives it its other name if it has one."""
    if field in body and "messages" in body:
        value = body.pop(field)
        if field in _OTHER_NAME:
            body[_OTHER_NAME[field]] = value
