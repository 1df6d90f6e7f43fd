"""Checks the images, sound and video in a chat. An engine would fetch any URL in them, from inside the cluster."""

import re
from collections.abc import Collection, Iterable

from cluster.common.chunks import Json
from cluster.common.errors import Invalid
from cluster.config.schema import HOST

MOST_MEDIUM_TOKENS = 65_536
"""The most tokens that a replica is believed to make of one, unless its context is longer."""

# This is stricter than any parser of URLs, since the engine's parser must not read another host into it.
_WEB_URL = re.compile(rf"https?://({HOST})/[^\s\\]*", re.IGNORECASE | re.ASCII)
TEXT_PARTS = ("text", "refusal", "thinking", "input_text", "output_text")


def checked_media(contents: Iterable[object], hosts: Collection[str]) -> list[Json]:
    """Takes the contents of messages that are not plain text, and returns their parts that are not text.

    It refuses a medium that is neither inline nor on one of the allowed `hosts`.
    """
    parts = [part for content in contents for part in _parts(content)]
    for part in parts:
        part.pop("uuid", None)  # To vLLM this is the key to a cache of media that all tenants share.
        for name, medium in part.items():
            if name.endswith("_url"):
                _require_allowed(medium.get("url") if isinstance(medium, dict) else medium, hosts)
            elif name.startswith("input_") and isinstance(medium, dict):  # llama.cpp fetches these too.
                for source in (medium.get("url"), medium.get("data")):
                    if isinstance(source, str) and ":" in source:  # Base64 has no colon.
                        _require_allowed(source, hosts)
    return [part for part in parts if part.get("type") not in TEXT_PARTS]


def _parts(content: object) -> list[Json]:
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise Invalid("invalid_value", "messages: content must be text or a list of parts.", param="messages")
    return content


def _require_allowed(url: object, hosts: Collection[str]) -> None:
    if isinstance(url, str) and (
        url.startswith("data:") or ((web := _WEB_URL.fullmatch(url)) and web[1].lower() in hosts)
    ):
        return
    otherwise = f", or from {', '.join(hosts)}" if hosts else ""
    raise Invalid("media_url_refused", f"Send media inline, as a data: URL{otherwise}.", param="messages")
