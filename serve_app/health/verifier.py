"""Decides when each replica that this gateway holds is checked or profiled, and runs that work in the replica's slots.

The model check is repeated for as long as the replica runs, and waits for a slot ahead of every queue. The self-check
and the profile are best-effort: they run only on an idle device, and give way to any tenant. `check_history.py` says
what the two checks mean.
"""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from cluster.common.errors import Refusal
from cluster.protocol.heartbeat import VerificationRecord
from cluster.protocol.records import FingerprintRecorded, HostCheckFailed, ProfileMeasured
from cluster.protocol.snapshot import Replica, Route
from cluster.protocol.verification import CheckResults, Fingerprint, VerificationSpec
from serve_app.health.canary import CanaryFailed, send_canary, take_fingerprint
from serve_app.health.check_history import CheckHistory
from serve_app.health.profiler import Profiler
from serve_app.routing.dispatcher import Dispatcher, GaveWay
from serve_app.routing.upstreams import Upstreams
from serve_app.scheduler.pool import Pool

logger = logging.getLogger(__name__)

_POLL_EVERY_S = 0.05
_IDLE_S = 1
"""A device must have been without tenants for this long before it is profiled."""
_SEATS_IDLE_S = 300
"""Seats sold from an earlier profile get this long, since a new one evicts the prompts that they have cached."""
_RETRY_FAILED_S, _RETRY_REJECTED_S = 1, 10
"""A failed model check is repeated after this long, and less often once the replica has been rejected."""
_RETRY_PROFILE_S = (2, 5, 15, 60)
"""A measurement that the replica refused or broke off is tried again after these times, and then the last."""
_PROFILE_TURN_S = 1
"""No further measurement is begun this long into a turn, so that a model check that is due gets its own."""


@dataclass
class _VerificationState:
    """What has been done for one generation of one replica, and when its next work is due."""

    keys: tuple[str | None, str]
    """The replica's fingerprint key and profile key. If either changes, its history starts afresh."""
    generation: int
    history: CheckHistory = field(default_factory=CheckHistory)
    profiler: Profiler | None = None
    profile_failures: int = 0
    is_self_checked: bool = False
    model_check_at_s: float = 0
    checked_against: tuple[bool, bool | None] | None = None
    """Whether a fingerprint was recorded, and whether the files were intact, at the last model check."""
    best_effort_at_s: float = 0
    has_failed_host: bool = False
    task: asyncio.Task[None] | None = None


class ReplicaVerifier:
    def __init__(self, dispatcher: Dispatcher, upstreams: Upstreams, heartbeat_soon: Callable[[], None]) -> None:
        self.unsent_records: list[VerificationRecord] = []
        """Heartbeats carry these fingerprints, profiles and failures of hosts until the ledger has recorded them."""
        self._dispatcher = dispatcher
        self._upstreams = upstreams
        self._heartbeat_soon = heartbeat_soon
        self._states: dict[str, _VerificationState] = {}

    def results(self, replica_id: str, generation: int) -> CheckResults:
        state = self._states.get(replica_id)
        return state.history.results if state and state.generation == generation else CheckResults()

    def note_failed_host(self, failure: HostCheckFailed) -> None:
        if failure not in self.unsent_records:
            self.unsent_records.append(failure)
            self._heartbeat_soon()

    def forget_hosts_besides(self, routes: Iterable[Route]) -> None:
        """Forgets the rejected replicas of hosts that have left the pool, so that a reinstated one starts afresh."""
        if failed := [name for name, state in self._states.items() if state.has_failed_host]:
            for name in set(failed) - {replica.id for route in routes for replica in route.replicas}:
                del self._states[name]

    async def verify_forever(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                for pool in self._dispatcher.pools.values():
                    for replica in pool.route.replicas:
                        if replica.verification and (work := self._next_work(pool, replica, replica.verification)):
                            self._states[replica.id].task = tasks.create_task(self._run(work))
                await asyncio.sleep(_POLL_EVERY_S)

    async def _run(self, work: Awaitable[None]) -> None:
        with suppress(Refusal):  # Work that got no slots is tried again when it is next due.
            await work
        self._heartbeat_soon()

    def _next_work(self, pool: Pool, replica: Replica, spec: VerificationSpec) -> Awaitable[None] | None:
        """Returns the work that is due, if any. A replica has only one task at a time."""
        if not pool.replicas.can_answer(replica):
            return None
        state, now_s = self._update_state(pool, replica, spec), time.monotonic()
        if state.task and not state.task.done():
            return None
        against = (spec.fingerprint is not None, spec.files_intact)
        if spec.fingerprint_key and (now_s >= state.model_check_at_s or against != state.checked_against):
            state.checked_against = against
            return self._model_check(pool, replica, spec, state)
        if pool.route.task != "generate" or now_s < state.best_effort_at_s or state.history.failures:
            return None
        idle_s = self._dispatcher.idle_s(replica)
        if not state.is_self_checked and idle_s is not None:
            return self._self_check(pool, replica, spec, state)
        is_profiled = spec.profiled or any(
            isinstance(record, ProfileMeasured) and record.key == spec.profile_key for record in self.unsent_records
        )
        has_seats = replica.profile and any(booking.seat for booking in replica.bookings)
        if not is_profiled and (idle_s or 0) >= (_SEATS_IDLE_S if has_seats else _IDLE_S):
            return self._profile(pool, replica, spec, state)
        return None

    def _update_state(self, pool: Pool, replica: Replica, spec: VerificationSpec) -> _VerificationState:
        """Returns the replica's state, which starts again after a restart or a change in what it is checked against."""
        keys, state = (spec.fingerprint_key, spec.profile_key), self._states.get(replica.id)
        if state is None or (state.keys != keys and not replica.is_untrusted):  # A host could change its keys at will.
            state = _VerificationState(keys, replica.generation)
        elif (state.keys, state.generation) != (keys, replica.generation):
            state.history.note_restart()
            state = _VerificationState(keys, replica.generation, state.history)
        elif state.checked_against and state.checked_against[0] and spec.fingerprint is None:
            # The operator has reset the recorded fingerprint.
            state = _VerificationState(keys, replica.generation, task=state.task)
        self._states[replica.id] = state
        self._dispatcher.set_rejected(pool, replica, state.history.results.rejected)
        return state

    async def _model_check(
        self, pool: Pool, replica: Replica, spec: VerificationSpec, state: _VerificationState
    ) -> None:
        state.model_check_at_s = time.monotonic() + _RETRY_FAILED_S
        history = state.history
        try:
            history.note_model_check(spec, await self._ask_for_check(pool, replica, spec))
        except CanaryFailed as error:
            logger.warning("%s could not be checked: %s", replica.id, error)
            history.note_evasion() if replica.is_untrusted else history.note_model_check(spec, None)
        is_proven = history.results.rejected and history.results.model_check == "failed"
        if replica.host and replica.is_untrusted and is_proven and not state.has_failed_host:
            reason = f"Its engine for {pool.route.model} failed the model check. {history.results.detail}"
            self.note_failed_host(HostCheckFailed(host=replica.host.name, reason=reason))
            state.has_failed_host = True
        if history.failures:
            wait_s: float = _RETRY_REJECTED_S if history.results.rejected else _RETRY_FAILED_S
        else:
            wait_s = self._dispatcher.config.check_interval.total_seconds() * random.uniform(0.5, 1.5)
        state.model_check_at_s = time.monotonic() + wait_s
        self._dispatcher.set_rejected(pool, replica, history.results.rejected)

    async def _ask_for_check(self, pool: Pool, replica: Replica, spec: VerificationSpec) -> Fingerprint | None:
        """With no fingerprint to compare, an untrusted host must still answer, since it is paid for being ready."""
        if spec.fingerprint and spec.files_intact is not False:
            async with self._dispatcher.internal_slots(pool, replica, 1, best_effort=False):
                return await take_fingerprint(self._upstreams, replica)
        if replica.is_untrusted and pool.route.task == "generate":
            async with self._dispatcher.internal_slots(pool, replica, 1, best_effort=False):
                await send_canary(self._upstreams, replica, "One, two,", 4, None, "completions")
        return None

    async def _self_check(
        self, pool: Pool, replica: Replica, spec: VerificationSpec, state: _VerificationState
    ) -> None:
        history = state.history
        answers: list[Fingerprint] = []
        try:
            async with self._dispatcher.internal_slots(pool, replica, 1, best_effort=True):
                with suppress(CanaryFailed):
                    for _ in range(1 if history.first_answer else 2):
                        answers.append(await take_fingerprint(self._upstreams, replica))
        except GaveWay:
            history.results = replace(history.results, self_check="inconclusive")
            state.best_effort_at_s = time.monotonic() + _IDLE_S
            return
        state.is_self_checked = True
        history.note_self_check(spec, answers)
        may_record = history.results.self_check == "passed" and not replica.is_untrusted
        if may_record and spec.fingerprint_key and not spec.fingerprint:
            model = pool.route.model
            self.unsent_records.append(FingerprintRecorded(key=spec.fingerprint_key, model=model, steps=answers[-1]))

    async def _profile(self, pool: Pool, replica: Replica, spec: VerificationSpec, state: _VerificationState) -> None:
        """Takes the profile's next measurements."""
        if not state.profiler or state.profiler.context != spec.context:  # A provider's may have become known.
            state.profiler = Profiler(self._upstreams, replica, spec.context)
        profiler = state.profiler
        profile, until_s = None, time.monotonic() + _PROFILE_TURN_S
        try:
            while not profile and time.monotonic() < until_s:
                async with self._dispatcher.internal_slots(pool, replica, profiler.slots_needed, best_effort=True):
                    profile, state.profile_failures = await profiler.measure_next(), 0
        except (CanaryFailed, ArithmeticError, ValueError) as error:
            logger.warning("%s could not be profiled: %s", replica.id, error)
            if not isinstance(error, CanaryFailed):  # A host can answer at times that no engine would.
                state.profiler = None
            state.best_effort_at_s = time.monotonic() + _RETRY_PROFILE_S[state.profile_failures]
            state.profile_failures = min(state.profile_failures + 1, len(_RETRY_PROFILE_S) - 1)
        if profile:
            state.profiler, state.best_effort_at_s = None, time.monotonic() + _IDLE_S
            self.unsent_records.append(ProfileMeasured(key=spec.profile_key, model=pool.route.model, profile=profile))
