"""The renter runs inside the ledger, and calls the launcher for decisions that are durable.

A machine is asked for once, by the ledger that recorded its rental, which alone has its token. After a crash or a lost
reply nobody asks again: the machine joins or is found in the launcher's list, or else its rental ends.
"""

import asyncio
import logging
import secrets
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from cluster.common.errors import SlotbookError, Unavailable, explain
from cluster.common.ids import stable_hash
from cluster.control.common.service import LEDGER, RentStatus, ServiceContext
from cluster.control.hosts.records import HOSTS
from cluster.control.rentals.decisions import RentalPlanner, RentalTimers, end_at_once
from cluster.control.rentals.needs import needs_now
from cluster.control.rentals.records import RENTALS, SALT, OrphanFound, Rental, RentalLaunched, RentingBegun
from cluster.launchers.launcher import Launcher, NothingStarted
from cluster.ledger.state import Events, LedgerState
from cluster.protocol.callers import sha256
from cluster.protocol.hosts import HostToken

logger = logging.getLogger(__name__)

_MOST_COMMANDS = 8
_LIST_EVERY = timedelta(seconds=30)
_LIST_RARELY = timedelta(minutes=10)
"""With nothing rented, only orphans are looked for."""
_LISTED_WITHIN = timedelta(minutes=1)
"""A new machine may be missing from the launcher's list for this long."""
_SHOWN_FOR = timedelta(hours=1)
"""A failed start is a fault for this long, unless a later one works."""


@dataclass
class _KnownLauncher:
    """A launcher, and what it last said. It is kept after its setting is removed, to stop what it started."""

    launcher: Launcher
    listed_at: datetime | None = None
    fault: str | None = None
    has_list: bool = False
    seen_at: dict[str, datetime] = field(default_factory=dict)
    """The last list had these machines of ours. One stays here, with the time of that list, until its rental ends."""
    told_to_stop: set[str] = field(default_factory=set)


class _FailedStart(NamedTuple):
    host: str
    error: str
    at: datetime


def _prefix_of(host: str) -> str:
    return host.rpartition("-")[0]


class Renter:
    def __init__(self, context: ServiceContext, lacking: Callable[[bool], Iterable[str]]) -> None:
        self._context, self._state, self._lacking = context, context.state, lacking
        self._timers = RentalTimers()
        self._launchers: dict[str, _KnownLauncher] = {}
        """Each is under the prefix of its machines' names."""
        self._calls: dict[str, asyncio.Task[None]] = {}
        """A start is under its host's name, and a sweep under its launcher's prefix."""
        self._failed_start: _FailedStart | None = None
        self._is_stopping = False
        self._at_once = asyncio.Semaphore(_MOST_COMMANDS)

    async def step(self) -> None:
        """Decides once. The launcher's calls go on in the background, so that a slow one delays no decision."""
        context = self._context
        has_work = context.config.rent or self._state[RENTALS] or self._launchers or context.cluster.rent.faults
        if not (has_work and self._is_in_charge):
            return
        if not self._state[SALT]:
            await context.commit(LEDGER, lambda state, now: [RentingBegun(salt=secrets.token_hex(16))])
        prefix, tokens, unmet = self._follow_configuration(), dict[str, HostToken](), dict[str, str]()

        def new_host() -> tuple[str, str]:
            token = HostToken.new(f"{prefix}-{secrets.token_hex(4)}", certificate)
            tokens[token.name] = token
            return token.name, sha256(token.secret)

        def decide(state: LedgerState, now: datetime) -> Events:
            nonlocal unmet
            # What cannot be listed could not be seen to have stopped, so it is not rented.
            is_open = prefix == self._follow_configuration() and prefix and self._launchers[prefix].has_list
            rent, may_rent = context.config.rent, is_open and not (context.cluster.draining or self._is_stopping)
            may_rent = may_rent and context.target_state().has_driver
            needs = needs_now(context, rent, self._lacking(rent.trusted), now) if rent and may_rent else []
            planner = RentalPlanner(context, self._timers, needs, now)
            unmet = yield from planner.begin(new_host)
            yield from planner.end(lambda host: _prefix_of(host) == prefix)

        try:
            if context.cluster.actual:
                certificate = await context.certificates.sha256()
                await context.commit(LEDGER, decide)
                for host in tokens.keys() & self._state[RENTALS].keys():
                    self._call(host, self._start(self._state[RENTALS][host], tokens[host]))
        finally:  # Machines must be stopped even while the log cannot be written.
            self._sweep_if_due(prefix)
            self._publish(unmet)

    async def end_all(self) -> list[str]:
        """Ends every machine as Slotbook stops, and returns those that may still run."""
        self._is_stopping = True
        self._follow_configuration()

        def decide(state: LedgerState, now: datetime) -> Events:
            for host in list(state[RENTALS]):
                yield from end_at_once(state, host, "Slotbook stopped")

        if self._state[RENTALS] and self._is_in_charge:
            with suppress(Unavailable):
                await self._context.commit(LEDGER, decide)
            await self.until_quiet()
            for prefix in self._launchers:
                self._call(prefix, self._sweep(prefix))
            await self.until_quiet()
        return sorted(self._state[RENTALS])

    async def until_quiet(self) -> None:
        while self._calls:
            await asyncio.wait(self._calls.values())

    async def close(self) -> None:
        for task in self._calls.values():
            task.cancel()
        await self.until_quiet()

    @property
    def _is_in_charge(self) -> bool:
        """A ledger that another has replaced must leave the machines to that one."""
        return not (self._context.snapshot.read_only or self._context.target_state().fatal)

    def _follow_configuration(self) -> str | None:
        """Returns the prefix of new machines' names.

        It holds the public URL, so that a copy of the log which runs elsewhere never stops the original's machines.
        """
        rent, url = self._context.config.rent, self._context.config.gateway.public_url
        if not (rent and url and self._state[SALT]):
            return None
        prefix, launcher = f"rent-{stable_hash(self._state[SALT][''], url, rent.account)[:8]}", Launcher(rent, url)
        self._launchers.setdefault(prefix, _KnownLauncher(launcher)).launcher = launcher
        return prefix

    def _call(self, name: str, work: Coroutine[Any, Any, None]) -> None:
        def done(task: asyncio.Task[None]) -> None:
            del self._calls[name]
            if not task.cancelled() and (error := task.exception()) and not isinstance(error, Unavailable):
                logger.error("A call to the launcher failed", exc_info=error)

        self._calls[name] = asyncio.create_task(work)
        self._calls[name].add_done_callback(done)

    async def _start(self, rental: Rental, token: HostToken) -> None:
        host, terms = rental.host, rental.terms

        def refused(state: LedgerState, now: datetime) -> Events:
            yield from end_at_once(state, host, "its launch was refused", terms.flavor_key)
            yield rental.paid(rental.begun_at)

        try:
            launcher = self._launchers[_prefix_of(host)].launcher
            async with self._at_once:
                await launcher.start(host, terms.flavor, terms.timeout_at - rental.begun_at, str(token))
        except SlotbookError as error:
            self._failed_start = _FailedStart(host, str(error), self._context.clock())
            if isinstance(error, NothingStarted):
                await self._context.commit(LEDGER, refused)
        else:
            self._failed_start = None
            await self._context.commit(LEDGER, lambda state, now: [RentalLaunched(host=host)])

    def _sweep_if_due(self, current: str | None) -> None:
        now = self._context.clock()
        for prefix, known in list(self._launchers.items()):
            is_busy = bool(self._rentals_of(prefix) or known.seen_at)
            if prefix in self._calls:
                continue
            if prefix != current and not is_busy:
                del self._launchers[prefix]
                continue
            every = _LIST_EVERY if is_busy or known.fault else _LIST_RARELY
            if not known.listed_at or now - known.listed_at >= every or self._to_stop(prefix) - known.told_to_stop:
                self._call(prefix, self._sweep(prefix))

    async def _sweep(self, prefix: str) -> None:
        """Stops the machines whose rentals are over, lists what runs, and stops the orphans among that."""
        known, stopping, faults = self._launchers[prefix], self._to_stop(prefix), dict[str, str]()

        async def stop(host: str) -> None:
            try:
                async with self._at_once:
                    await known.launcher.stop(host)
            except (SlotbookError, OSError) as error:
                faults[host] = f"The rented machine {host} still runs. {explain(error)}"

        known.told_to_stop = stopping
        await asyncio.gather(*map(stop, stopping))
        known.listed_at = at = self._context.clock()
        try:
            running = {host for host in await known.launcher.running() if _prefix_of(host) == prefix}
        except (SlotbookError, OSError) as error:
            known.has_list, known.fault = False, f"The rented machines could not be listed. {explain(error)}"
            return
        listed_before, known.has_list = set(known.seen_at), True
        orphans = sorted(running - self._state[RENTALS].keys())

        def decide(state: LedgerState, now: datetime) -> Events:
            for rental in self._rentals_of(prefix):
                yield from self._follow(state, rental, running, stopping, at)
            yield from (OrphanFound(host=host) for host in orphans if host not in listed_before)

        # A ledger that another has replaced fails here, and so never takes its successor's machines for orphans.
        await self._context.commit(LEDGER, decide)
        known.seen_at = {h: t for h, t in known.seen_at.items() if h in self._state[RENTALS]}
        known.seen_at |= dict.fromkeys(running, at)
        for host in orphans:
            await stop(host)
        known.fault = next((faults[host] for host in sorted(running) if host in faults), None)

    def _follow(self, state: LedgerState, rental: Rental, running: set[str], stopped: set[str], at: datetime) -> Events:
        """Records what a list that was asked for `at` that time says of one rental."""
        host, terms, actual = rental.host, rental.terms, self._context.cluster.actual
        is_overdue = rental.launched_at and at - rental.launched_at >= _LISTED_WITHIN
        if host in running:
            yield from [] if rental.launched_at else [RentalLaunched(host=host)]
        elif host in stopped and (rental.launched_at or at >= terms.join_by):  # Until then a lost start may arrive.
            seen_at = self._launchers[_prefix_of(host)].seen_at.get(host, terms.timeout_at)
            yield rental.paid(min(at, max(terms.timeout_at, seen_at)))
        elif is_overdue and actual and host not in actual.tunnels:
            yield from end_at_once(state, host, "its machine had stopped", terms.flavor_key)

    def _rentals_of(self, prefix: str) -> list[Rental]:
        return [rental for host, rental in self._state[RENTALS].items() if _prefix_of(host) == prefix]

    def _to_stop(self, prefix: str) -> set[str]:
        """The clock and a stop of Slotbook count even if the log could not record them."""
        now, rentals = self._context.clock(), self._rentals_of(prefix)
        over = (
            r for r in rentals if self._is_stopping or r.host not in self._state[HOSTS] or now >= r.terms.timeout_at
        )
        return {rental.host for rental in over} - self._calls.keys()

    def _publish(self, unmet: dict[str, str]) -> None:
        adrift = frozenset(host for host in self._state[RENTALS] if _prefix_of(host) not in self._launchers)
        faults = [known.fault for known in self._launchers.values()]
        if (failed := self._failed_start) and self._context.clock() - failed.at < _SHOWN_FOR:
            has_started = (rental := self._state[RENTALS].get(failed.host)) and rental.launched_at
            faults += [] if has_started else [f"The rented machine {failed.host} may not have started. {failed.error}"]
        faults += (
            f"The rented machine {host} may still run, and its launcher is no longer configured. Put `rent` and "
            f"gateway.public_url back as they were, or stop the machine yourself and run `slotbook rental end {host}`."
            for host in sorted(adrift)
        )
        self._context.cluster.rent = RentStatus(tuple(filter(None, faults)), unmet, adrift)
