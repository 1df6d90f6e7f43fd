"""Parses a model's `source`, which names a hub repository, one GGUF file in a repository, or a local path."""

import re
from dataclasses import dataclass
from pathlib import Path

from cluster.common.paths import expand_user

_HUB_SOURCE = re.compile(r"(?P<repo>\w[\w.-]*(?:/\w[\w.-]*)?)(?:/(?P<file>(?:\w[^/]*/)*\w[^/]*\.gguf))?", re.A)


@dataclass(frozen=True)
class HubSource:
    """A repository on the Hugging Face hub, or one GGUF file in it."""

    repo: str
    file: str | None


def parse_source(source: str) -> HubSource | Path:
    """Parses a source that `normalize_source` has produced."""
    if source.startswith("/"):
        return Path(source)
    match = _HUB_SOURCE.fullmatch(source)
    if not match or ".." in match["repo"] or "--" in match["repo"]:
        raise ValueError(
            f"{source!r} is not a source. Write owner/repository, owner/repository/file.gguf, or a local "
            "path that starts with /, ./ or ~"
        )
    return HubSource(match["repo"], match["file"])


def normalize_source(source: str, *, relative_to: Path | None) -> str:
    """Rewrites a source as people paste it into the one form that `parse_source` reads.

    Local paths become absolute, so that the source means the same in every process, and hub URLs become names.
    """
    path = expand_user(source)
    if relative_to and (source.startswith(".") or (source and (relative_to / path).exists())):
        path = relative_to / path
    if path.is_absolute():
        return str(path.parent.resolve() / path.name)
    source = source.removeprefix("hf://").removeprefix("https://huggingface.co/").rstrip("/")
    source = re.sub(r"^([^/]+/[^/]+)/(?:blob|resolve|tree)/main(?=/|$)", r"\1", source)
    parse_source(source)
    return source
