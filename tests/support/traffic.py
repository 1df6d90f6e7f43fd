"""Runs synthetic clients against a real pool and the simulator's batch, on the benchmarks' fake clock."""

import random
from dataclasses import dataclass, field, replace

from cluster.engines.simulator.batch import RunningBatch, Settings
from cluster.engines.simulator.costs import LinearCosts
from cluster.perf.seat_capacity import SeatCapacity
from cluster.perf.step_model import StepModel
from cluster.protocol.booking import Seat
from loadtest.fake_clock.clock import Clock
from loadtest.fake_clock.engine import NETWORK_S, Engine, Run
from loadtest.fake_clock.gateway import Gateway, booked_route
from loadtest.fake_clock.profile import measure_profile
from loadtest.scoring import StreamResult
from loadtest.workload import Turn
from tests.support.pools import queue, replica


def costs(step_ms, sequence_ms, prefill_ms, context_ms=0):
    return LinearCosts(*(ms / 1000 for ms in (step_ms, sequence_ms, prefill_ms, context_ms)))


@dataclass
class Client:
    """Each of its connections sends one request after another. Lengths and pauses are ranges."""

    tenant: str
    connections: int
    prompt: tuple
    answer: tuple
    pause_s: tuple = (0, 0)
    weight: float = 1
    density: int = 1
    """Its prompts have this many times the tokens that they are estimated at."""
    can_continue: bool = False
    input_error: float = 0
    done: list = field(default_factory=list)
    failed: list = field(default_factory=list)

    def kept(self, rate):
        """Returns the share of its requests that had the rate, and their first token within half a second."""
        good = [t.progress.tokens_per_s >= rate and t.progress.first_s - t.arrived_s <= 0.5 for t in self.done]
        return sum(good) / (len(good) + len(self.failed))

    @property
    def tokens(self):
        return sum(sum(request.used) for request in self.done)


class Traffic:
    def __init__(self, engine, slots=64, *, lends=False, context=8192, settings=None, **seated):
        """`seated` gives each tenant a `Seat` to be sized, or the rate and streams of a seat without a size.

        `settings` are the simulator's beside its slots.
        """
        settings = Settings(slots, **settings or {})
        profile, kv_tokens = measure_profile(settings, engine, context), min(settings.kv_tokens, slots * context)
        capacity, self.seats = SeatCapacity(StepModel.fit(profile), slots, context, kv_tokens, 10), {}
        for tenant, seat in seated.items():
            if isinstance(seat, Seat):
                self.seats[tenant] = capacity.promised(capacity.sized(seat), [list(self.seats.values())])
            else:
                self.seats[tenant] = replace(unsized := Seat(*seat, "wait"), batch=capacity.sized(unsized).batch)
        has_priorities = settings.scheduling_policy == "priority"
        served = replica(slots=slots, profile=profile, weights_id="w", has_priorities=has_priorities)
        served = replace(served, kv_tokens=kv_tokens if kv_tokens < slots * context else None)
        self.batch, self.clock, self._random = RunningBatch(settings, engine), Clock(), random.Random(1)
        route = booked_route(served, context, self.seats, lends=lends)
        self._gateway = Gateway([Engine(self.clock, self.batch)], route, queue(1000))
        self.pool, self.preempted = self._gateway.pool, self._gateway.preempted

    def run(self, seconds, *clients):
        """Returns the tokens generated in a second."""
        for client in clients:
            for _ in range(client.connections):
                self.clock.after(0, self._ask, client)
        before = self.batch.counts.generation_tokens
        self.clock.run(seconds)
        return (self.batch.counts.generation_tokens - before) / seconds

    def _ask(self, client):
        def on_end():
            (client.failed if run.result.error else client.done).append(self._gateway.attempts.pop(run))
            self.clock.after(NETWORK_S + self._random.uniform(*client.pause_s), self._ask, client)

        prompt, answer = self._random.randint(*client.prompt), self._random.randint(*client.answer)
        run = Run(client.tenant, Turn(prompt * client.density, answer, ()), StreamResult(self.clock.now_s), on_end)
        fields = {"weight": client.weight, "can_continue": client.can_continue, "input_error": client.input_error}
        self._gateway.send(run, input_tokens=prompt, **fields)
