"""A schema tells the ledger which events and tables exist. Each control feature contributes one `Feature` to it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, reduce
from operator import or_
from sqlite3 import Connection
from typing import Annotated, Any, NamedTuple, cast, get_args

from pydantic import Field, TypeAdapter

from cluster.ledger.records import Change, Event, LedgerOpened, Record, StillServing
from cluster.ledger.state import STATUS, Apply, ChangedRows, LedgerState, TableSpec

Summary = tuple[str, str]
"""A summary is the id or name of what an event was done to, and one line that says what was done."""


class AuditedValues(NamedTuple):
    """The audit log works out what an event changed from the values that the event sets."""

    of: str
    """An event's values are compared with those of the earlier events that give the same name here."""
    new: Mapping[str, Any]
    initial: Mapping[str, Any] = {}
    """A value is null before any event sets it, unless it is given here."""


@dataclass(frozen=True)
class Feature:
    """A feature declares what it stores. Wherever a field takes events, it takes one class or a union of classes."""

    events: Any
    apply: Apply
    tables: Sequence[TableSpec[Any, Any]]
    summarize: Callable[[Any, LedgerState, Connection], Summary] | None = None
    """The function describes an event for the audit log. Without it, the log shows none of the feature's events.

    It must name each field that it shows, so that no hash or engine's environment can slip in.
    """
    routine: Any = ()
    """These events are too frequent or too small for the audit log."""
    audited_values: Callable[[Any], AuditedValues | None] = lambda event: None
    also_applies: Any = ()
    """`apply` is also called for these events of other features, after their own feature has applied them."""
    sql: str = ""
    """The SQL creates the feature's own tables in the projection, if they do not exist."""
    project: Callable[[Connection, Sequence[Event], ChangedRows], None] | None = None
    """The function updates those tables from one record's events, and from the rows of the state that they changed."""
    not_copied: Any = ()
    """The projection keeps no copy of a change that has only these events, so a repair cannot recover it."""


def _apply_own(state: LedgerState, event: LedgerOpened | StillServing, at: datetime, author: str) -> None:
    if isinstance(event, LedgerOpened):
        state.update_status(boot=event.boot)


_OWN = Feature(
    LedgerOpened | StillServing,
    _apply_own,
    [STATUS],
    summarize=lambda *_: ("ledger", "Opened the ledger"),
    routine=StillServing,
    not_copied=StillServing,
)


class Schema:
    """A schema is the sum of some features, and of the ledger's own events."""

    def __init__(self, *features: Feature) -> None:
        self.features = (_OWN, *features)
        self.feature_of = {kind: feature for feature in self.features for kind in _classes(feature.events)}
        self.audited = tuple(k for k, f in self.feature_of.items() if f.summarize and not issubclass(k, f.routine))
        """The audit log shows the events of these classes."""
        self.not_copied = tuple(feature.not_copied for feature in self.features)

    def new_state(self) -> LedgerState:
        appliers: dict[type, list[Apply]] = {kind: [feature.apply] for kind, feature in self.feature_of.items()}
        for feature in self.features:
            for kind in _classes(feature.also_applies):
                appliers[kind].append(feature.apply)
        return LedgerState([table for feature in self.features for table in feature.tables], appliers)

    def state_of(self, rows: Iterable[tuple[str, str | bytes]]) -> LedgerState:
        """Returns the state with these saved rows, each of which comes with the name of its table."""
        state = self.new_state()
        for name, row in rows:
            table = state.tables[name]
            table.restore(*table.spec.row.validate_json(row))
        return state

    @cached_property
    def change(self) -> type[Change]:
        """Returns the model that parses a change. It refuses an event that no feature declares."""
        return cast(type[Change], Change.__class_getitem__(self._event))

    @cached_property
    def changes(self) -> TypeAdapter[list[Change]]:
        return TypeAdapter(cast(Any, list)[self.change])

    @cached_property
    def record(self) -> type[Record]:
        """Returns the model that parses a record."""
        return cast(type[Record], Record.__class_getitem__(self._event))

    @cached_property
    def _event(self) -> Any:
        return Annotated[reduce(or_, self.feature_of), Field(discriminator="type")]


def _classes(events: Any) -> tuple[type, ...]:
    return (events,) if isinstance(events, type) else get_args(events)
