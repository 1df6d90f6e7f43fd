"""Defines what can be said of a member, whether in a request or in a roster."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

MemberRole = Literal["member", "admin"]

MOST_MEMBERS = 5000
"""A tenant may have this many members, with those who were removed, since their history is kept."""


class MemberTerms(NamedTuple):
    member: str
    changes: Mapping[str, Any]
    """Any of `name`, `role`, `may_book` and a key's limits. What is left out stays as it is."""


class Roster(NamedTuple):
    column: str
    """The heading of the column that names the members."""
    people: Sequence[MemberTerms]
    remove_absent: bool = False


def folded(text: str) -> str:
    """Returns the form in which names are compared, since course systems and people vary their case."""
    return unicodedata.normalize("NFC", text.strip().lower())


def member_name(text: str) -> str:
    if not re.fullmatch(r"\w[\w.@+'#=-]{0,127}", name := folded(text)):
        raise ValueError(f"{text!r:.60} is no address, login or id. Use up to 128 letters, digits and _ . @ + ' # = -")
    return name
