"""A confirmation applies to what a person was shown.

A preview and its change run the same plan. The preview takes the plan's events back, and gives a code that stands for
what it showed. A change that is sent with that code is refused if its plan would now show something else.
"""

from collections.abc import Callable, Generator
from datetime import datetime
from typing import TypeVar

from pydantic import BaseModel, Field

from cluster.common.errors import Conflict
from cluster.common.ids import stable_hash
from cluster.ledger.records import Event
from cluster.ledger.state import Decide, Events, LedgerState


class Preview(BaseModel):
    confirmation: str = Field(description="Send it with the change, which is then made only if this still holds")


Shown = TypeVar("Shown", bound=Preview)
Planned = Generator[Event, None, Shown]
"""A plan yields events like any decision, and then returns a view of what it did."""
Plan = Callable[[LedgerState, datetime], Planned[Shown]]


def code_for(*terms: object) -> str:
    """Returns the code for these terms. They must leave out whatever moves with the clock, or no code would match."""
    return stable_hash(repr(terms))[:16]


def rehearse(plan: Plan[Shown], state: LedgerState, now: datetime, author: str) -> Shown:
    """Runs a plan, takes its events back, and returns what it would have done."""
    shown = []

    def events() -> Events:
        shown.append((yield from plan(state, now)))

    with state.trial():
        state.follow(events(), now, author)
    return shown[0]


def confirmed(plan: Plan[Preview], confirmation: str | None) -> Decide:
    """Returns the decision that carries out the plan. The writer takes its events back if the code does not match."""

    def decide(state: LedgerState, now: datetime) -> Events:
        require_unchanged((yield from plan(state, now)), confirmation)

    return decide


def require_unchanged(shown: Preview, confirmation: str | None) -> None:
    if confirmation not in (None, shown.confirmation):
        message = "What this would do has changed since it was shown, so nothing was done."
        raise Conflict("confirmation_outdated", message, param="confirmation")
