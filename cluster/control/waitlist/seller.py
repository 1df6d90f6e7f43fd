"""The seller tries the waiting entries in order of arrival whenever room may have appeared.

It tries a few in each decision, so that the ledger's other work goes on between them. A new sale waits until all have
been tried, and so cannot take room that an entry could have had. What has been tried is kept in memory only, and is
noted once its decision is durable: after a restart or a failed write, the entries are simply tried again.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from itertools import islice, takewhile
from typing import NamedTuple, TypeVar

from cluster.booking.calendar import Calendar
from cluster.booking.offers import WAKES_AHEAD, OfferCatalog
from cluster.booking.placement import reach_of_moves
from cluster.common.errors import OutOfFunds, Refusal, Unavailable
from cluster.control.bookings.records import ENDED_BOOKINGS, BookingMade
from cluster.control.bookings.relocation import evacuate
from cluster.control.bookings.sale import Sale
from cluster.control.capacity import capacity_version
from cluster.control.common.accounts import TENANTS, account_nanos
from cluster.control.common.host_offers import HOST_OFFERS
from cluster.control.common.service import LEDGER, Cached, ServiceContext
from cluster.control.devices import BLOCKS, DEVICES, DRAINS
from cluster.control.keys.decisions import caller_of
from cluster.control.keys.records import KEYS, owner_keys
from cluster.control.models.records import PROFILES
from cluster.control.waitlist.decisions import MOST_IN_ALL, booking_events, lacks_room, lapse_of
from cluster.control.waitlist.records import WAITING, Entry, WaitlistLeft, in_order
from cluster.ledger.records import Event
from cluster.ledger.state import Events, LedgerState
from cluster.protocol.booking import NEVER

T = TypeVar("T")

_AT_ONCE = 4
"""One decision tries this many entries."""
_MOST_STEPS = 3 * MOST_IN_ALL // _AT_ONCE
"""A sale gives up after this many decisions, which takes room that keeps appearing before a long list is through."""
_HINDERED_EVERY_S = 30
"""An entry with a hindrance is tried again this often, since money and hours also come back as bookings end."""
_ALL_EVERY_S = 300
"""Every entry is tried again this often, for the little room that comes of moves and of shorter changeovers."""
_LONGEST_CHANGEOVER = timedelta(minutes=30)
"""Whatever is further than this from a window is taken to have no bearing on that window's changeover."""
_BUSY = "waitlist_busy"


_EarlyEnds = frozenset[tuple[str, datetime]]
"""These bookings were cancelled or failed, at these times."""


class _TriedEntry(NamedTuple):
    at: datetime
    last_end: str | None
    """This booking had ended last."""
    hindrance: Refusal | None
    """The entry was refused for this, and not for a lack of room."""
    means: object
    """These were its tenant's credit and limits."""


@dataclass
class _Round:
    """A round holds the attempts that were made on one basis."""

    basis: object = None
    early_ends: _EarlyEnds = frozenset()
    attempts: dict[str, _TriedEntry] = field(default_factory=dict)
    has_begun: bool = False
    short: str | None = None
    """The next entry has room, and its tenant, named here, can pay once the gateways give back their leases."""


class WaitlistSeller:
    def __init__(self, context: ServiceContext) -> None:
        self._context, self._state = context, context.state
        self._round, self._lock = _Round(), asyncio.Lock()
        self._hindrances: dict[str, Refusal | None] = {}
        self._first_lapse, self._early_ends = Cached[datetime](), Cached[_EarlyEnds]()

    def hindrance(self, entry_id: str) -> Refusal | None:
        return self._hindrances.get(entry_id)

    def require_tried(self, now: datetime) -> None:
        if self._state[WAITING] and any(self._untried(self._current_round(now), now)):
            raise Unavailable(_BUSY, "Room has come free, and the waitlist has it first. Try again shortly.")

    async def after_entries(self, sell: Callable[[], Awaitable[T]]) -> T:
        for _ in range(_MOST_STEPS):
            try:
                return await sell()
            except Unavailable as refusal:
                if refusal.code != _BUSY:
                    raise
            await self.step()
        return await sell()

    async def catch_up(self) -> None:
        """Ends the entries that have lapsed, and books those that can be booked. The ledger calls it at every tick."""
        for _ in range(_MOST_STEPS):
            if not await self.step():
                return

    async def step(self) -> bool:
        """Makes one decision if any is due, and returns whether one was."""
        async with self._lock:
            if not self._has_work(self._context.clock()):
                return False
            await self._context.leases.until_known()
            if tenant := await self._commit(recalled=None):
                async with self._context.leases.recalled(tenant):
                    await self._commit(recalled=tenant)
            return True

    def _has_work(self, now: datetime) -> bool:
        if not (state := self._state)[WAITING]:
            return False
        models = self._context.models
        first_lapse = self._first_lapse.get(
            (state[WAITING].version, state[KEYS].version, state[TENANTS].version, id(models), models),
            lambda: min((lapse_of(state, entry, models)[0] for entry in state[WAITING].values()), default=NEVER),
        )
        self._round = self._current_round(now)
        return first_lapse < now or (self._can_sell and any(self._untried(self._round, now, or_lately=True)))

    @property
    def _can_sell(self) -> bool:
        return self._context.cluster.actual is not None and not self._context.cluster.draining

    async def _commit(self, recalled: str | None) -> str | None:
        """Returns the tenant whose leases must be recalled before the next entry can be tried, if there is one."""
        after = self._round

        def decide(state: LedgerState, now: datetime) -> Events:
            nonlocal after
            yield from self._lapses(state, now)
            before = self._current_round(now)
            kept = {name: attempt for name, attempt in before.attempts.items() if name in state[WAITING]}
            after = replace(before, attempts=kept, short=None)
            if self._can_sell:
                yield from self._try_next(after, recalled, now)

        await self._context.commit(LEDGER, decide)
        self._round = after
        hindrances = self._hindrances | {name: attempt.hindrance for name, attempt in after.attempts.items()}
        self._hindrances = {name: hindrances.get(name) for name in self._state[WAITING]}
        return after.short

    def _lapses(self, state: LedgerState, now: datetime) -> Events:
        models = self._context.models
        for entry in in_order(state):
            at, reason = lapse_of(state, entry, models)
            if at < now:
                hindrance = self.hindrance(entry.id)
                too_late = f"It could not be booked. {hindrance}" if hindrance else "No room came in time."
                yield WaitlistLeft(entry=entry.id, state="lapsed", reason=reason or too_late)

    def _try_next(self, current: _Round, recalled: str | None, now: datetime) -> Events:
        state, catalog = self._state, self._context.offers()
        if not current.has_begun:  # A booking that was sold and has lost its device comes before every entry.
            lost, current.has_begun = catalog.bookable.actual.out_of_service(state[DEVICES]), True
            yield from evacuate(state, catalog, lost, now, thorough=False)
        for entry in list(islice(self._untried(current, now, or_lately=True), _AT_ONCE)):
            sale = self._sale(entry, catalog, now)
            try:
                events = booking_events(sale, entry)
                rivals = islice(self._asking_no_more(entry, events, current), _AT_ONCE)
                if any(_has_room(self._sale(rival, catalog, now), rival) for rival in rivals):
                    current.attempts.clear()  # Room has appeared unnoticed, and the earlier entries have it first.
                    return
                yield from events
            except Refusal as refusal:
                may_recall = isinstance(refusal, OutOfFunds) and entry.terms.tenant != recalled
                if may_recall and _lacks_only_leases(sale, entry):
                    current.short = entry.terms.tenant
                    return
                hindrance = None if lacks_room(refusal) else refusal.with_headers({})  # The copy has no traceback.
                current.attempts[entry.id] = _TriedEntry(now, self._last_end(), hindrance, self._means(entry))

    def _sale(self, entry: Entry, catalog: OfferCatalog, now: datetime) -> Sale:
        context = self._context
        caller = caller_of(self._state, entry.made_by, context.model_names, context.models.values())
        return Sale(self._state, catalog, context.gateways.leased, caller, now)

    def _asking_no_more(self, entry: Entry, events: Sequence[Event], current: _Round) -> Iterator[Entry]:
        """Yields the earlier entries that lacked room when they were tried, though this booking might do for them."""
        start, terms = next(event.start for event in events if isinstance(event, BookingMade)), entry.terms
        for one in takewhile(lambda one: one.place < entry.place, in_order(self._state)):
            attempt, theirs = current.attempts.get(one.id), one.terms
            is_less = theirs.gpus <= terms.gpus and theirs.request.duration <= terms.request.duration
            fits = theirs.request.model == terms.request.model and one.earliest_start <= start <= theirs.latest_start
            if is_less and fits and attempt and not attempt.hindrance:
                yield one

    def _untried(self, current: _Round, now: datetime, *, or_lately: bool = False) -> Iterator[Entry]:
        """Yields the entries that may have room now, in order, and with `or_lately` those that are due another try."""
        # A booking that ends on time leaves room only to an entry that is about to start and lacked a changeover.
        last_end, soon = self._last_end(), now + _LONGEST_CHANGEOVER
        for entry in in_order(self._state):
            if (
                not (attempt := current.attempts.get(entry.id))
                or (attempt.last_end != last_end and entry.terms.latest_start < soon)
                or (attempt.hindrance and attempt.means != self._means(entry))
                or (or_lately and _is_old(attempt, now))
            ):
                yield entry

    def _current_round(self, now: datetime) -> _Round:
        """Returns the round so far, without the attempts that a change of room or prices has outdated."""
        state, context, ended, known = self._state, self._context, self._state[ENDED_BOOKINGS], self._round
        actual, withheld = context.cluster.actual, context.cluster.withheld
        basis = (
            actual and {status.device.id for status in actual.devices if status.state == "ready"} - withheld,
            (dict(state[BLOCKS]), dict(state[DRAINS]), dict(state[HOST_OFFERS])),
            actual and (actual.hosts, actual.offers, actual.hosts and state[TENANTS].version),
            (context.config, context.models, capacity_version(state), state[PROFILES].version),
        )
        early_ends = self._early_ends.get(
            (ended.version,),
            lambda: frozenset((name, s.at) for name, s in ended.items() if s.value.state != "completed"),
        )
        if basis != known.basis:
            return _Round(basis, early_ends)
        if early_ends is known.early_ends or not (
            freed := [ended[name].value for name, _ in early_ends - known.early_ends]
        ):
            return known
        # An ended booking's `end` is when it ended, and no longer shows how much time it had.
        first, last = min(b.taken_at for b in freed), max(b.start + b.duration for b in freed)
        first, last = reach_of_moves(state[Calendar], first - WAKES_AHEAD, last + _LONGEST_CHANGEOVER, now)
        first, last = first - _LONGEST_CHANGEOVER, last + _LONGEST_CHANGEOVER
        far = {entry.id for entry in state[WAITING].values() if entry.deadline < first or last < entry.earliest_start}
        return _Round(basis, early_ends, {name: attempt for name, attempt in known.attempts.items() if name in far})

    def _means(self, entry: Entry) -> object:
        state, tenant = self._state, entry.terms.tenant
        keys = [state[KEYS].get(key) for key in owner_keys(state, entry.made_by)]
        return account_nanos(state, tenant, "credit"), state[TENANTS][tenant], keys

    def _last_end(self) -> str | None:
        return next(reversed(self._state[ENDED_BOOKINGS]), None)


def _is_old(attempt: _TriedEntry, now: datetime) -> bool:
    """The periods are the same for all entries, so that they become due together and keep their order."""
    period_s = _HINDERED_EVERY_S if attempt.hindrance else _ALL_EVERY_S
    return attempt.at.timestamp() // period_s != now.timestamp() // period_s


def _has_room(sale: Sale, entry: Entry) -> bool:
    try:
        return bool(booking_events(sale, entry))
    except Refusal as refusal:
        return not lacks_room(refusal)


def _lacks_only_leases(sale: Sale, entry: Entry) -> bool:
    try:
        return bool(booking_events(replace(sale, leased=lambda quota: 0), entry))
    except Refusal:
        return False
