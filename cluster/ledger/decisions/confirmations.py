"""A confirmation applies to what was shown.

A preview and its change run the same plan. The preview takes the plan's events back, and gives a code that stands for
what it showed. A change that is sent with that code is refused if its plan would now show something else.
"""

from collections.abc import Callable, Generator, Iterator
from datetime import datetime
from typing import TypeVar

from pydantic import BaseModel, Field

from cluster.common.errors import Conflict
from cluster.common.ids import stable_hash
from cluster.ledger.records import Event
from cluster.ledger.state import LedgerState


class Preview(BaseModel):
    confirmation: str = Field(description="Send it with the change, which is then made only if this still holds")


Shown = TypeVar("Shown", bound=Preview)

Plan = Callable[[LedgerState, datetime], Generator[Event, None, Shown]]
"""A decision that also returns what it did, as people are shown it."""


def code_for(*terms: object) -> str:
    """The terms must leave out whatever moves with the clock alone, or no confirmation would ever match."""
    return stable_hash(repr(terms))[:16]


def rehearse(plan: Plan[Shown], books: LedgerState, now: datetime, actor: str) -> Shown:
    shown = []

    def events() -> Iterator[Event]:
        shown.append((yield from plan(books, now)))

    with books.trial():
        books.follow(events(), now, actor)
    return shown[0]


def confirmed(plan: Plan[Preview], confirmation: str | None) -> Callable[[LedgerState, datetime], Iterator[Event]]:
    """The decision that carries out the plan. The writer takes its events back if it is refused at the end."""

    def decide(books: LedgerState, now: datetime) -> Iterator[Event]:
        shown = yield from plan(books, now)
        if confirmation not in (None, shown.confirmation):
            message = "What this would do has changed since it was shown, so nothing was done."
            raise Conflict("confirmation_outdated", message, param="confirmation")

    return decide
