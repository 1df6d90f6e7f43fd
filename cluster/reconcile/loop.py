"""The loop that polls the actors, plans, applies the plan's steps and tells the ledger, five times a second.

It tells the operator how that goes, through a log line for each change.
"""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, cast

from cluster.common.clock import LedgerClock
from cluster.common.errors import SlotbookError, Superseded, explain
from cluster.common.event_loop import collect_rarely
from cluster.common.ids import new_id
from cluster.common.metrics import WORK_BOUNDS_S, Histogram, MetricSample
from cluster.models.actor import ModelCache
from cluster.protocol.actual_state import ActualState
from cluster.protocol.changes import ChangePage, LogPosition
from cluster.protocol.devices import Device
from cluster.protocol.reconcile import ReconcileStatus, TargetState
from cluster.protocol.state_changes import StateReceiver, StateSender
from cluster.protocol.verification import CheckResults
from cluster.reconcile import steps
from cluster.reconcile.clients import ANSWER_WITHIN_S, ActorClients
from cluster.reconcile.hosts import HostClients, TunnelsClient
from cluster.reconcile.plan import Plan
from cluster.reconcile.standing_plan import StandingPlan
from cluster.reconcile.turns import Turns
from cluster.runtime.owner import RuntimeOwner

logger = logging.getLogger(__name__)

_TICK_S = 0.2
_METRICS_EVERY_S = 1
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.5, 60.0


class LedgerClient(Protocol):
    """The calls that the reconciler makes to the ledger."""

    @property
    def tunnels(self) -> TunnelsClient: ...

    async def target_changes(self, seen: LogPosition | None, /) -> ChangePage: ...

    async def observe_changes(self, page: ChangePage, status: ReconcileStatus, /) -> bool: ...

    async def report_metrics(self, samples: Sequence[MetricSample], /) -> None: ...


@dataclass
class _Backoff:
    """The pause before a failed action is tried again, which doubles with each failure."""

    node: str | None = None
    pause_s: float = _FIRST_PAUSE_S / 2
    until: float = 0

    def failed(self) -> float:
        """Notes a failure, and returns the new pause."""
        self.pause_s = min(2 * self.pause_s, _LONGEST_PAUSE_S)
        self.until = time.monotonic() + self.pause_s
        return self.pause_s


class Reconciler:
    """Runs in the driver and applies each plan. Its state is only a convenience: a new one decides the same."""

    def __init__(self, ledger: LedgerClient, clients: ActorClients, actual: ActualState | None = None) -> None:
        self._ledger = ledger
        self._clients = clients
        self._hosts = HostClients(ledger.tunnels)
        self._clock = LedgerClock()
        self._running: dict[str, asyncio.Task[None]] = {}
        self._backoffs: dict[str, _Backoff] = {}
        self._times = Histogram(WORK_BOUNDS_S)
        self._errors = {"round": 0, "step": 0}
        self._metrics_sent_s = -math.inf
        self._plan = StandingPlan()
        self._turns = Turns()
        self._targets, self._observations = StateReceiver(TargetState({})), StateSender(new_id("driver"))
        self._told: LogPosition | None = None
        """The ledger has the actual state up to here."""
        self.target = TargetState({})
        self.actual = actual or ActualState()
        self.status = ReconcileStatus()

    async def run(self) -> None:
        """Reconciles until it is cancelled or a newer driver takes over."""
        collect_rarely()
        backoff = _Backoff()
        try:
            while True:
                try:
                    # This comes first, or iterations that always fail would never be reported.
                    await self._send_metrics()
                    began_s = time.monotonic()
                    await self.step()
                    self._times.observe(time.monotonic() - began_s)
                    backoff = _Backoff()
                    await asyncio.sleep(_TICK_S / 10 if self._turns.waiting else _TICK_S)
                except Superseded:
                    raise
                except Exception as error:
                    self._errors["round"] += 1
                    pause_s = min(backoff.failed(), 5)
                    _log_failure("reconcile", error, pause_s)
                    await asyncio.sleep(pause_s)
        finally:
            self._clients.polls.close()
            for task in self._running.values():
                task.cancel()

    async def step(self) -> None:
        """Reconciles once. The plan's steps go on in the background, so that a slow one delays no other."""
        earlier = self.actual
        own = await self._clients.observe(earlier, self.target.now and self._clock())
        may_have_hosts = self.target.now is None or self.target.hosts or earlier.hosts
        actual = await self._hosts.added_to(own, earlier) if may_have_hosts else own
        if actual != earlier:
            self.actual = actual
            _log_changes(earlier.changed_since(actual), actual.changed_since(earlier))
        asked_s = time.monotonic()
        self._targets.take(await self._ledger.target_changes(self._targets.position))
        target = self._targets.state
        self._clock.follow(target.now, time.monotonic() - asked_s)
        decided = self._plan.plan(target, self.actual, target.now or self._clock(), self._turns.skipped)
        _log_faults(self.target, target)
        self.target = target
        for booking in decided.status.bookings.keys() - self.status.bookings.keys():
            logger.warning("Booking %s cannot be served. %s", booking[0], decided.status.bookings[booking].summary)
        self.status = decided.status

        begun = self._begin_all(decided)
        # The next poll must show these engines, or their memory would be given out again. The ledger shows a host's.
        starting = ((steps.node_of(step), task) for step, task in begun if isinstance(step, steps.Start))
        if starts := [task for node, task in starting if node not in self.actual.hosts]:
            await asyncio.wait(starts, timeout=ANSWER_WITHIN_S)
        await self._tell_ledger()

    def _begin_all(self, decided: Plan) -> list[tuple[steps.Step, asyncio.Task[None]]]:
        """Begins the steps of the nodes whose turn it is, and of the hosts that are connected."""
        skipped, nodes = self._turns.skipped, list(map(steps.node_of, decided.steps))
        held = skipped.union(node for node in nodes if node in self.actual.hosts and self._hosts.is_away(node))
        due = {str(step): step for step, node in zip(decided.steps, nodes, strict=True) if node not in held}
        self._backoffs = {name: one for name, one in self._backoffs.items() if name in due or one.node in skipped}
        ready = {name: step for name, step in due.items() if self._may_begin(name)}
        chosen = self._turns.take(Counter(map(steps.node_of, ready.values())))
        return [(step, self._begin(step, name)) for name, step in ready.items() if steps.node_of(step) in chosen]

    async def _tell_ledger(self) -> None:
        for told in (self._told, None):  # A ledger that has restarted needs the whole state.
            page = self._observations.changes(self.actual, told)
            if await self._ledger.observe_changes(page, self.status):
                self._told = page.position
                return

    async def _send_metrics(self) -> None:
        if time.monotonic() - self._metrics_sent_s >= _METRICS_EVERY_S:
            self._metrics_sent_s = time.monotonic()
            errors = (MetricSample("reconcile_errors_total", (kind,), count) for kind, count in self._errors.items())
            await self._ledger.report_metrics([MetricSample("reconcile_seconds", (), self._times.value()), *errors])

    def _may_begin(self, name: str) -> bool:
        """Says whether the step is neither still running nor pausing after a failure."""
        return name not in self._running and time.monotonic() >= self._backoffs.get(name, _Backoff()).until

    def _begin(self, step: steps.Step, name: str) -> asyncio.Task[None]:
        self._clients.polls.ask_next([steps.actor_of(step)])
        self._running[name] = asyncio.create_task(self._attempt(step, name))
        return self._running[name]

    async def _attempt(self, step: steps.Step, name: str) -> None:
        try:
            await self._apply(step)
        except Exception as error:
            self._errors["step"] += 1
            _log_failure(name, error, self._backoffs.setdefault(name, _Backoff(steps.node_of(step))).failed())
        finally:
            del self._running[name]
            self._clients.polls.ask_next([steps.actor_of(step)])

    def _cache(self, node: str) -> ModelCache:
        return cast(ModelCache, self._hosts.proxy(node)) if node in self.actual.hosts else self._clients.caches[node]

    def _owner(self, device: Device) -> RuntimeOwner:
        if device.node in self.actual.hosts:
            return cast(RuntimeOwner, self._hosts.proxy(device.node, device.id))
        return self._clients.owners[device]

    async def _apply(self, step: steps.Step) -> None:
        if isinstance(step, steps.EngineStep):
            logger.info("%s %s: %s", type(step).__name__, step.spec.id, step.reason)
        match step:
            case steps.Inspect():
                if step.commit:
                    await self._cache(step.node).pin(step.model, step.commit)
                await self._cache(step.node).inspect(step.model)
            case steps.Fetch():
                await self._cache(step.node).fetch(step.model)
            case steps.PrepareForHosts():
                await self._cache(step.node).prepare_for_hosts(step.model)
            case steps.Retain():
                await self._cache(step.node).retain(step.in_use, step.known)
            case steps.NoteBooking():
                await self._owner(step.device).note_booking(step.booked)
            case steps.Allocate():
                await self._owner(step.device).allocate(step.booking)
            case steps.Deallocate():
                await self._owner(step.device).deallocate(step.booking_id, step.has_workspace)
            case steps.StartWorkspace():
                await self._owner(step.spec.devices[0]).start_workspace(step.spec)
            case steps.Start(spec):
                await self._owner(spec.devices[0]).start(spec)
            case steps.Drain(spec):
                await self._owner(spec.devices[0]).drain(spec.id, step.by)
            case steps.Restart(spec):
                await self._owner(spec.devices[0]).restart(spec.id, step.generation)
            case steps.SetLoras(spec):
                await self._owner(spec.devices[0]).set_loras(spec.id, step.model)
            case steps.Sleep(spec):
                await self._owner(spec.devices[0]).sleep(spec.id)
            case steps.Stop(spec):
                await self._owner(spec.devices[0]).stop(spec.id)


def _log_failure(what: str, error: Exception, pause_s: float) -> None:
    """Logs a warning, with a traceback only if the error is of a kind that points to a bug."""
    unexpected = None if isinstance(error, SlotbookError | OSError) else error
    logger.warning("Could not %s; trying again in %g s. %s", what, pause_s, explain(error), exc_info=unexpected)


def _log_changes(earlier: ActualState, actual: ActualState) -> None:
    """Logs the engines that have changed state, and each new cause or warning of a device."""
    known = {(engine.spec.id, engine.state) for engine in earlier.engines}
    for engine in actual.engines:
        if (engine.spec.id, engine.state) in known:
            continue
        if engine.state == "ready":
            logger.info("Engine %s is ready", engine.spec.id)
        elif engine.state in ("restarting", "failed"):
            logger.warning("%s", engine.failure if engine.state == "failed" else f"{engine.error} Restarting it.")
    logged = {(status.device.id, text) for status in earlier.devices for text in (status.cause, *status.warnings)}
    for status in actual.devices:
        for text in filter(None, (status.cause, *status.warnings)):
            if (status.device.id, text) not in logged:
                logger.warning("%s is %s. %s", status.device.id, status.state, text)


def _log_faults(earlier: TargetState, target: TargetState) -> None:
    """Logs the ledger's new faults, and the replicas that have just failed a check."""
    for fault in set(target.faults) - set(earlier.faults):
        logger.warning("%s", fault)
    for replica, load in target.loads.items() if target.loads is not earlier.loads else ():
        if load.checks.self_check != "differs" and load.checks.model_check != "failed" and not load.checks.rejected:
            continue
        checks, before = load.checks, earlier.loads[replica].checks if replica in earlier.loads else CheckResults()
        if checks.self_check == "differs" != before.self_check:
            logger.warning("%s answered its self-check differently from the first time.", replica)
        if checks.model_check == "failed" != before.model_check:
            logger.warning("%s failed its model check. %s", replica, checks.detail)
        if checks.rejected and not before.rejected:
            logger.warning("%s is out of service until it passes its model check.", replica)
