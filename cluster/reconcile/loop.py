"""Asks, plans, acts, and tells the ledger what it saw; again and again."""

import asyncio
import logging
import math
import time
from dataclasses import dataclass

from cluster.common.clock import LedgerClock
from cluster.common.collector import collect_rarely
from cluster.common.errors import SlotbookError, Superseded, explain
from cluster.ledger.actor import Ledger
from cluster.protocol.reconcile import ActualState, ReconcileStatus, TargetState
from cluster.reconcile import steps
from cluster.reconcile.clients import ANSWER_WITHIN_S, Crew
from cluster.reconcile.news import log_changes, log_faults
from cluster.reconcile.plan import plan
from cluster.reconcile.rounds import Rounds
from cluster.reconcile.upkeep import upkeep

logger = logging.getLogger(__name__)

_TICK_S = 0.2
_TELL_EVERY_S = 1
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.5, 60.0


@dataclass
class _Backoff:
    pause_s: float = _FIRST_PAUSE_S / 2
    until: float = 0

    def failed(self) -> float:
        self.pause_s = min(2 * self.pause_s, _LONGEST_PAUSE_S)
        self.until = time.monotonic() + self.pause_s
        return self.pause_s


class Reconciler:
    """Its memory is a convenience only: a new one reaches the same conclusions."""

    def __init__(self, ledger: Ledger, crew: Crew, observed: ActualState | None = None) -> None:
        self._ledger = ledger
        self._crew = crew
        self._clock = LedgerClock()
        self._under_way: dict[str, asyncio.Task[None]] = {}
        self._backoffs: dict[str, _Backoff] = {}
        self._rounds = Rounds()
        self._told_s = -math.inf
        self.desired = TargetState({})
        self.observed = observed or ActualState()
        self.outlook = ReconcileStatus()

    async def run(self) -> None:
        collect_rarely()
        backoff = _Backoff()
        try:
            while True:
                try:
                    await self._tell_figures()  # first, or rounds that always fail would never be heard of
                    began_s = time.monotonic()
                    await self.step()
                    self._rounds.times.observe(time.monotonic() - began_s)
                    backoff = _Backoff()
                    await asyncio.sleep(_TICK_S)
                except Superseded:
                    raise
                except Exception as error:
                    self._rounds.failed += 1
                    pause_s = min(backoff.failed(), 5)
                    _log_failure("reconcile", error, pause_s)
                    await asyncio.sleep(pause_s)
        finally:
            for task in self._under_way.values():
                task.cancel()

    async def step(self) -> None:
        earlier, self.observed = (
            self.observed,
            await self._crew.observe(self.observed, self.desired.now and self._clock()),
        )
        log_changes(earlier, self.observed)
        asked_s, desired = time.monotonic(), await self._ledger.desired()
        self._clock.follow(desired.now, time.monotonic() - asked_s)
        decided = plan(desired, self.observed, desired.now or self._clock())
        log_faults(self.desired, desired)
        self.desired = desired
        for booking in decided.outlook.bookings.keys() - self.outlook.bookings.keys():
            logger.warning("Booking %s cannot be served. %s", booking[0], decided.outlook.bookings[booking].summary)
        self.outlook = decided.outlook

        due = [*upkeep(desired, self.observed), *decided.steps]
        names = set(map(str, due))
        self._backoffs = {name: backoff for name, backoff in self._backoffs.items() if name in names}
        begun = [(step, task) for step in due if (task := self._begin(step))]
        # The next observation must show these engines, or their room would be given out again.
        if starts := [task for step, task in begun if isinstance(step, steps.Start)]:
            await asyncio.wait(starts, timeout=ANSWER_WITHIN_S)
        await self._ledger.observe(self.observed, decided.outlook)

    async def _tell_figures(self) -> None:
        if time.monotonic() - self._told_s >= _TELL_EVERY_S:
            self._told_s = time.monotonic()
            await self._ledger.note_figures(self._rounds.figures())

    def _begin(self, step: steps.Step) -> asyncio.Task[None] | None:
        name = str(step)
        if name in self._under_way or time.monotonic() < self._backoffs.get(name, _Backoff()).until:
            return None
        self._under_way[name] = asyncio.create_task(self._attempt(step, name))
        return self._under_way[name]

    async def _attempt(self, step: steps.Step, name: str) -> None:
        try:
            await self._apply(step)
        except Exception as error:
            self._rounds.failed_steps += 1
            _log_failure(name, error, self._backoffs.setdefault(name, _Backoff()).failed())
        finally:
            del self._under_way[name]

    async def _apply(self, step: steps.Step) -> None:
        match step:
            case steps.Inspect():
                await self._crew.caches[step.node].inspect(step.model)
            case steps.Fetch():
                await self._crew.caches[step.node].fetch(step.model)
            case steps.Retain():
                await self._crew.caches[step.node].retain(step.in_use, step.known)
            case steps.NoteBooking():
                await self._crew.owners[step.device].note_booking(step.booked)
            case _:
                await self._apply_to_engine(step)

    async def _apply_to_engine(self, step: steps.EngineStep) -> None:
        logger.info("%s %s: %s", type(step).__name__, step.spec.id, step.reason)
        owner = self._crew.owners[step.spec.devices[0]]
        match step:
            case steps.Start():
                await owner.start(step.spec)
            case steps.Drain():
                await owner.drain(step.spec.id, step.by)
            case steps.Restart():
                await owner.restart(step.spec.id, step.generation)
            case steps.Stop():
                await owner.stop(step.spec.id)


def _log_failure(what: str, error: Exception, pause_s: float) -> None:
    unexpected = None if isinstance(error, SlotbookError | OSError) else error
    logger.warning("Could not %s; trying again in %g s. %s", what, pause_s, explain(error), exc_info=unexpected)
