"""Provides the base class of every section of the configuration, and the validators that sections share.

People write YAML by hand, so these accept the usual ways of writing a value and refuse what is probably a mistake.
"""

from typing import Annotated
from urllib.parse import urlsplit

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator


class Section(BaseModel):
    """A table of keys in the configuration file. An unknown key is an error, since it is usually a misspelling."""

    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_default(cls, keys: object) -> object:
        """Drops the keys that have no value, because a key is often left with nothing under it but comments."""
        if not isinstance(keys, dict):
            return keys
        return {key: value for key, value in keys.items() if value is not None or key not in cls.model_fields}


def _refuse_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a whole number, not true or false")
    return value


def as_list(value: object) -> object:
    """Splits text at commas and spaces, so that a short list may be written on one line."""
    return value.replace(",", " ").split() if isinstance(value, str) else value


def as_text(value: object) -> object:
    """Turns an unquoted number or boolean back into the text that was meant."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float) else value


def lowered(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def is_http_url(url: str) -> bool:
    """Says whether the URL names an HTTP or HTTPS server and holds no credentials."""
    parts = urlsplit(url)
    return parts.scheme in ("http", "https") and bool(parts.hostname) and not parts.username and parts.port != 0


Count = Annotated[int, BeforeValidator(_refuse_boolean)]
"""An integer that refuses true and false, which pydantic would read as 1 and 0."""
ShortName = Annotated[str, BeforeValidator(as_text), Field(pattern=r"^[A-Za-z0-9][\w.-]*$", max_length=64)]
"""The length is not part of the pattern, where each repetition of Unicode's letters would take 100 KB of memory."""
ANY_CASE = BeforeValidator(lowered)
"""Annotates an enumerated value, so that people may type it in any letter case."""
