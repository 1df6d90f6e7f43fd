"""Simulates a week of a small cluster with and without batches, and prints how busy its devices were.

Run it as `python -m tests.simulation.week`. The ledger, the plan and the scheduler are real. An engine only computes
when each request has its first token and its last, from the profile and from how many share its steps when it starts.
"""

import argparse
import asyncio
import random
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

from cluster.booking.calendar import Calendar
from cluster.common.paths import Paths
from cluster.perf.step_model import StepModel
from loadtest.fake_clock.clock import Clock
from loadtest.scoring import percentile
from loadtest.tables import print_table
from serve_app.scheduler.request import ScheduledRequest
from tests.support.builders import NOW, model
from tests.support.world import AS_OPERATOR, PRICES, PROFILE, World

HOUR_S, DAY_S = 3600, 86_400
DEVICES, LOAD_S = "abcd", 90
MODELS = [
    model("chat", gib=20, prices=PRICES),
    *(model(name, gib=20, min_replicas=0, prices=PRICES) for name in ("coder", "judge")),
]
_STEPS = StepModel.fit(PROFILE)
_CHAT_EVERY_S = {"chat": 10, "coder": 60}
_WORKING_HOURS, _WORKING_DAYS = range(9, 18), 5
_BACKLOGS = ("chat", "judge")
_QUIET_STEP_S = 30
_WAITING = 2
"""Each batch keeps this many requests waiting."""


@dataclass
class Outcome:
    seconds: float = 0
    busy_s: float = 0
    """Devices had a tenant's request in an engine's slots for this long in all."""
    slot_s: float = 0
    """The same, with each moment weighed by the share of the slots that were in use."""
    waits_s: list[float] = field(default_factory=list)
    """Each request that was not a batch's waited this long for its slots."""
    ended: Counter[str] = field(default_factory=Counter)
    late_s: float = 0
    """The bookings began this late in all."""

    @property
    def busy(self):
        return self.busy_s / self.seconds / len(DEVICES)


class Week:
    def __init__(self, world, *, has_batches):
        self.world, self.clock, self.outcome = world, Clock(), Outcome()
        self._backlogs = _BACKLOGS if has_batches else ()
        self._step_s, self._has_timer, self._counted_s = {}, set(), 0

    async def run(self, first_hour, hours):
        """Time counts from midnight before a Monday."""
        world, clock = self.world, self.clock
        await world.services.tenants.create(AS_OPERATOR, "lab", None)
        await world.profile("chat")
        self._zero_s = (world.clock() - NOW).total_seconds() - first_hour * HOUR_S
        clock.now_s = self._counted_s = first_hour * HOUR_S
        until_s = clock.now_s + hours * HOUR_S
        bookings = await self._fill_the_calendar(until_s)
        while clock.now_s < until_s:
            was_changing = bool(world.steps) or self._is_changing()
            world.steps.clear()
            clock.after(step_s := 1 if was_changing else _QUIET_STEP_S, lambda: None)
            look_s = clock.now_s + step_s
            clock.run_until(lambda: clock.now_s >= look_s or (not was_changing and self._lacks_engine()))  # noqa: B023
            world.clock.now = NOW + timedelta(seconds=self._now_s)
            await world.look()
            for name in world.pools:
                self._schedule(name)
        statements = [await world.statement(booking) for booking in bookings]
        self.outcome.late_s = sum(line.seconds for one in statements for line in one.lines if line.item == "late_start")
        self.outcome.seconds = self._counted_s - first_hour * HOUR_S
        return self.outcome

    @property
    def _now_s(self):
        return self._zero_s + self.clock.now_s

    async def _fill_the_calendar(self, until_s):
        """On each working day a seat is booked for the morning, and a whole device for three hours of the afternoon."""
        rng, bookings = random.Random("week"), []

        def ask(name, tenant, start_s, hours, every_s):
            at_s = start_s
            while (at_s := at_s + rng.expovariate(1 / every_s)) < min(start_s + hours * HOUR_S - 30, until_s):
                if at_s > self.clock.now_s:
                    size = {"input_tokens": rng.randint(100, 1000), "max_tokens": rng.randint(100, 600)}
                    self.clock.after(at_s - self.clock.now_s, self._ask, name, tenant, size)

        for day_s in range(0, _WORKING_DAYS * DAY_S, DAY_S):
            for name, every_s in _CHAT_EVERY_S.items():
                ask(name, "staff", day_s + _WORKING_HOURS[0] * HOUR_S, len(_WORKING_HOURS), every_s)
            for name, tenant, hour, rate in (("chat", "acme", 9, 40), ("coder", "lab", 14, None)):
                if self.clock.now_s < (start_s := day_s + hour * HOUR_S) < until_s:
                    at = -(-(self._zero_s + start_s) // 60)
                    bookings.append(await self.world.book(name, at, minutes=180, rate=rate, tenant=tenant))
                    ask(name, tenant, at * 60 - self._zero_s, 3, 20)
        return bookings

    def _is_changing(self):
        engines = self.world.engines.values()
        soon = self.world.clock() + timedelta(seconds=_QUIET_STEP_S)
        is_due = any(not one.is_active for one in self.world.state[Calendar].due(soon))
        return is_due or self._lacks_engine() or any(one.state not in ("ready", "sleeping") for one in engines)

    def _lacks_engine(self):
        return any(
            pool.spot_wait_s(self._now_s) is not None and not pool.route.replicas for pool in self.world.pools.values()
        )

    def _ask(self, name, tenant, size):
        request, pool = ScheduledRequest(tenant, 1, self._now_s, can_continue=True, **size), self.world.pools[name]
        self._enter(name, request, pays_per_token=not pool.covers(request, self._now_s))
        self._schedule(name)

    def _enter(self, name, request, *, pays_per_token):
        self._advance(name)
        request.pays_per_token = pays_per_token
        self._act_on(name, self.world.pools[name].enter(request, self._now_s))

    def _schedule(self, name):
        pool = self.world.pools[name]
        self._advance(name)
        self._act_on(name, pool.schedule(self._now_s))
        while name in self._backlogs and sum(request.is_batch for request in pool.waiting()) < _WAITING:
            size = {"input_tokens": 2000, "max_tokens": 6000, "deadline_s": self._now_s + DAY_S}
            self._enter(name, ScheduledRequest("evals", 1, self._now_s, **size), pays_per_token=True)
        if name not in self._has_timer and any(not request.is_batch for request in pool.waiting()):
            self._has_timer.add(name)
            self.clock.after(0.25, lambda: (self._has_timer.remove(name), self._schedule(name)))

    def _act_on(self, name, decided):
        for request in decided:
            if request.refusal:
                self.outcome.ended["refused"] += 1
            elif request.preempted_for:
                if request in self._step_s:
                    del self._step_s[request]
                rest = {"max_tokens": max(1, request.max_tokens - request.progress.tokens), "is_resumed": True}
                self._enter(name, request.fresh_copy(**rest), pays_per_token=True)
            else:
                replica = self.world.pools[name].replicas.get(request.replica.id)
                step_s = self._step_s[request] = _STEPS.step_s(replica.used_slots + replica.batch_slots)
                self.clock.after(first_s := _STEPS.prefill_s(request.input_tokens) + step_s, self._schedule, name)
                self.clock.after(first_s + request.max_tokens * step_s, self._end, name, request)
                if not (request.is_batch or request.is_resumed):
                    self.outcome.waits_s.append(request.granted_s - request.arrived_s)

    def _end(self, name, request):
        if request in self._step_s:
            self._advance(name)
            del self._step_s[request]
            request.progress.finish(request.max_tokens)
            self.world.pools[name].leave(request, self._now_s)
            self.outcome.ended[request.tier] += 1
            self._schedule(name)

    def _advance(self, name):
        """Counts the time since the last change, and gives the model's requests the tokens that they have had."""
        if spent_s := self.clock.now_s - self._counted_s:
            used = Counter(request.replica.id for request in self._step_s)
            self.outcome.busy_s += spent_s * len(used)
            self.outcome.slot_s += spent_s * used.total() / MODELS[0].slots
            self._counted_s = self.clock.now_s
        for request, step_s in self._step_s.items():
            answering_s = self._now_s - request.granted_s - _STEPS.prefill_s(request.input_tokens)
            if request.replica.served_name == name and answering_s > 0:
                request.note_output(int(answering_s / step_s) + 1, self._now_s)


async def simulate(paths, first_hour, hours, *, has_batches):
    world = World(paths, DEVICES, MODELS)
    world.load_s = LOAD_S
    return await Week(await world.open(), has_batches=has_batches).run(first_hour, hours)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, default=7)
    rows = []
    for has_batches in (False, True):
        with tempfile.TemporaryDirectory() as folder:
            paths = Paths(Path(folder), Path(folder) / "cache")
            week = asyncio.run(simulate(paths, 0, 24 * parser.parse_args().days, has_batches=has_batches))
        shares = (f"{share:.1%}" for share in (week.busy, week.slot_s / week.seconds / len(DEVICES)))
        waits = (f"{percentile(week.waits_s, percent):.2f} s" for percent in (95, 100))
        counts = (len(week.waits_s), week.ended["refused"], round(week.late_s), week.ended["batch"])
        rows.append(["with" if has_batches else "without", *shares, *waits, *(f"{count:,}" for count in counts)])
    headings = (
        "batches",
        "busy",
        "slots in use",
        "wait, p95",
        "longest",
        "other requests",
        "refused",
        "bookings late, s",
    )
    print_table((*headings, "batch requests"), rows)


if __name__ == "__main__":
    main()
