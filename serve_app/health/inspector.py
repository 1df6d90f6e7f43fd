"""Checks and profiles each replica that this gateway holds, within its slots and at no tenant's cost."""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from cluster.common.errors import Refusal
from cluster.protocol.heartbeat import VerificationRecord
from cluster.protocol.records import FingerprintRecorded, ProfileMeasured
from cluster.protocol.snapshot import Replica
from cluster.protocol.verification import CheckResults, Fingerprint, VerificationSpec
from serve_app.health.asking import NoAnswer, take_fingerprint
from serve_app.health.profiler import Profiler
from serve_app.health.verdicts import Verdicts
from serve_app.routing.dispatcher import Dispatcher, Yielded
from serve_app.routing.upstreams import Upstreams
from serve_app.scheduler.pool import Pool

logger = logging.getLogger(__name__)

_QUIET_S = 1
"""How long a device must have been without tenants before it is profiled."""
_AGAIN_S = 1
"""After a failed model check."""
_AGAIN_WHEN_REJECTED_S = 10
_PAUSE_AFTER_NO_ANSWER_S = 60


@dataclass
class _Subject:
    identity: tuple[str | None, str]
    generation: int
    verdicts: Verdicts = field(default_factory=Verdicts)
    profiler: Profiler | None = None
    self_checked: bool = False
    model_check_at_s: float = 0
    judged_on: tuple[bool, bool | None] | None = None
    spare_work_at_s: float = 0
    task: asyncio.Task[None] | None = None


class ReplicaVerifier:
    def __init__(self, dispatcher: Dispatcher, upstreams: Upstreams, report_soon: Callable[[], None]) -> None:
        self._dispatcher = dispatcher
        self._upstreams = upstreams
        self._report_soon = report_soon
        self._subjects: dict[str, _Subject] = {}
        self.verification_records: list[VerificationRecord] = []
        """Until the ledger has them."""

    def checks(self, replica_id: str, generation: int) -> CheckResults:
        subject = self._subjects.get(replica_id)
        return subject.verdicts.checks if subject and subject.generation == generation else CheckResults()

    async def inspect_forever(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                for pool in self._dispatcher.pools.values():
                    for replica in pool.route.replicas:
                        if replica.verification and (work := self._next_work(pool, replica, replica.verification)):
                            self._subjects[replica.id].task = tasks.create_task(self._do(work))
                await asyncio.sleep(0.05)

    async def _do(self, work: Awaitable[None]) -> None:
        with suppress(Refusal):  # it is tried again in its turn
            await work
        self._report_soon()

    def _next_work(self, pool: Pool, replica: Replica, verification: VerificationSpec) -> Awaitable[None] | None:
        if not pool.members.can_answer(replica):
            return None
        subject, now_s = self._subject(pool, replica, verification), time.monotonic()
        if subject.task and not subject.task.done():
            return None
        news = (verification.fingerprint is not None, verification.files_intact)
        if verification.fingerprint_key and (now_s >= subject.model_check_at_s or news != subject.judged_on):
            subject.judged_on = news
            return self._model_check(pool, replica, verification, subject)
        if pool.route.task != "generate" or now_s < subject.spare_work_at_s or subject.verdicts.failures:
            return None
        quiet_s = self._dispatcher.quiet_s(replica)
        if not subject.self_checked and quiet_s is not None:
            return self._self_check(pool, replica, verification, subject)
        if not verification.profiled and not self._has_found(verification.profile_key) and (quiet_s or 0) >= _QUIET_S:
            return self._profile(pool, replica, verification, subject)
        return None

    def _subject(self, pool: Pool, replica: Replica, verification: VerificationSpec) -> _Subject:
        identity = (verification.fingerprint_key, verification.profile_key)
        subject = self._subjects.get(replica.id)
        if subject is None or subject.identity != identity:
            subject = _Subject(identity, replica.generation)
        elif subject.generation != replica.generation:
            subject.verdicts.restarted()
            subject = _Subject(identity, replica.generation, subject.verdicts)
        elif subject.judged_on and subject.judged_on[0] and verification.fingerprint is None:  # the operator reset it
            subject = _Subject(identity, replica.generation, task=subject.task)
        self._subjects[replica.id] = subject
        self._dispatcher.set_rejected(pool, replica, subject.verdicts.checks.rejected)
        return subject

    async def _model_check(
        self, pool: Pool, replica: Replica, verification: VerificationSpec, subject: _Subject
    ) -> None:
        subject.model_check_at_s = time.monotonic() + _AGAIN_S
        answer = None
        if verification.fingerprint and verification.files_intact is not False:
            with suppress(NoAnswer):
                async with self._dispatcher.own_slots(pool, replica, 1, yields=False):
                    answer = await take_fingerprint(self._upstreams, replica)
        verdicts = subject.verdicts
        verdicts.model_checked(verification, answer)
        if verdicts.failures:
            pause_s: float = _AGAIN_WHEN_REJECTED_S if verdicts.checks.rejected else _AGAIN_S
        else:
            pause_s = self._dispatcher.limits.check_interval.total_seconds() * random.uniform(0.5, 1.5)
        subject.model_check_at_s = time.monotonic() + pause_s
        self._dispatcher.set_rejected(pool, replica, verdicts.checks.rejected)

    async def _self_check(
        self, pool: Pool, replica: Replica, verification: VerificationSpec, subject: _Subject
    ) -> None:
        verdicts = subject.verdicts
        answers: list[Fingerprint] = []
        try:
            async with self._dispatcher.own_slots(pool, replica, 1, yields=True):
                with suppress(NoAnswer):
                    for _ in range(1 if verdicts.first_answer else 2):
                        answers.append(await take_fingerprint(self._upstreams, replica))
        except Yielded:
            verdicts.checks = replace(verdicts.checks, self_check="inconclusive")
            subject.spare_work_at_s = time.monotonic() + _QUIET_S
            return
        subject.self_checked = True
        verdicts.self_checked(verification, answers)
        if verdicts.checks.self_check == "passed" and verification.fingerprint_key and not verification.fingerprint:
            model = pool.route.model
            self.verification_records.append(
                FingerprintRecorded(key=verification.fingerprint_key, model=model, steps=answers[-1])
            )

    async def _profile(self, pool: Pool, replica: Replica, verification: VerificationSpec, subject: _Subject) -> None:
        profiler = subject.profiler = subject.profiler or Profiler(self._upstreams, replica.slots, verification.context)
        try:
            async with self._dispatcher.own_slots(pool, replica, profiler.slots_needed, yields=True):
                profile = await profiler.measure_next(replica)
        except NoAnswer as error:
            logger.warning("%s could not be profiled: %s", replica.id, error)
            subject.spare_work_at_s = time.monotonic() + _PAUSE_AFTER_NO_ANSWER_S
            return
        if profile:
            subject.profiler, subject.spare_work_at_s = None, time.monotonic() + _QUIET_S
            self.verification_records.append(
                ProfileMeasured(key=verification.profile_key, model=pool.route.model, profile=profile)
            )

    def _has_found(self, key: str) -> bool:
        return any(finding.key == key for finding in self.verification_records)
