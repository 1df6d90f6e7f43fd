"""Images, sound and video in messages. An engine would fetch any address that it is given, from inside the cluster."""

import re
from collections.abc import Collection, Iterable

from cluster.common.chunks import Json
from cluster.common.errors import Invalid
from cluster.config.gateway import HOST

MEDIUM_TOKENS = 1000
"""A guess, for admission. What is billed is the replica's own count."""

# Stricter than any parser of URLs, since the engine's must not read another host into it.
_WEB_URL = re.compile(rf"https?://({HOST})/[^\s\\]*", re.IGNORECASE | re.ASCII)
_TEXT_PARTS = ("text", "refusal", "thinking", "input_text", "output_text")


def checked_media(messages: Iterable[Json], hosts: Collection[str]) -> list[Json]:
    """The parts that are not text."""
    parts = [part for message in messages for part in _parts(message.get("content"))]
    for part in parts:
        part.pop("uuid", None)  # vLLM's key to a cache of media that all tenants share
        for name, medium in part.items():
            if name.endswith("_url"):
                _require_allowed(medium.get("url") if isinstance(medium, dict) else medium, hosts)
            elif name.startswith("input_") and isinstance(medium, dict):  # llama.cpp fetches these too
                for source in (medium.get("url"), medium.get("data")):
                    if isinstance(source, str) and ":" in source:  # base64 has none
                        _require_allowed(source, hosts)
    return [part for part in parts if part.get("type") not in _TEXT_PARTS]


def _parts(content: object) -> list[Json]:
    if content is None or isinstance(content, str):
        return []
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
