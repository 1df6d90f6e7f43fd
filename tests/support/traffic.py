"""Runs clients against a real pool and the simulator's batch, on a fake clock."""

import heapq
import itertools
import random
from dataclasses import dataclass, field, replace

from cluster.booking import seats
from cluster.engines.simulator.batch import Batch, Sequence, Settings
from cluster.engines.simulator.costs import LinearCosts
from cluster.protocol.booking import Seat
from cluster.protocol.snapshot import PublishedBooking
from cluster.protocol.verification import Profile
from serve_app.scheduler.pool import Pool
from serve_app.scheduler.request import ScheduledRequest
from tests.support.pools import queue, replica, route

_RESCHEDULE_S = 0.01
_NETWORK_S = 0.001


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
    done: list = field(default_factory=list)

    def kept(self, rate):
        """Returns the share of its requests that had the rate, and their first token within half a second."""
        good = [t.progress.tokens_per_s >= rate and t.progress.first_s - t.arrived_s <= 0.5 for t in self.done]
        return sum(good) / len(good)

    @property
    def tokens(self):
        return sum(sum(request.used) for request in self.done)


class Traffic:
    def __init__(self, engine, slots=64, *, lends=False, **seated):
        """`seated` gives tenants their seats."""
        batches = (*(1 << power for power in range((slots - 1).bit_length())), slots)
        profile = Profile({n: 1 / (engine.step_s + n * engine.sequence_s) for n in batches}, 1 / engine.prefill_token_s)
        speeds = seats.speeds_for_sale(profile, slots, 10)
        sold = {tenant: seats.with_batch(Seat(*seat, "wait"), speeds) for tenant, seat in seated.items()}
        served = replica(slots=slots, profile=profile, weights_id="w")
        if sold:
            spot_slots = min(seat.batch for seat in sold.values()) - sum(seat.streams for seat in sold.values())
            bookings = tuple(
                PublishedBooking(tenant, tenant, True, seat=seat, lends=lends) for tenant, seat in sold.items()
            )
            served = replace(served, bookings=bookings, spot_slots=spot_slots)
        self.pool = Pool(route(served, context=8192, long_input=4096), queue(1000), 0)
        self.batch, self.now_s, self.generated = Batch(Settings(slots), engine), 0, 0
        self._events, self._order, self._random = [], itertools.count(), random.Random(1)
        self._clients, self._sequences, self._is_stepping, self.preempted = {}, {}, False, []
        self._after(0, self._reschedule)

    def run(self, seconds, *clients):
        """Returns the tokens generated in a second."""
        for client in clients:
            for _ in range(client.connections):
                self._after(0, self._ask, client)
        until_s, before = self.now_s + seconds, self.generated
        while self._events[0][0] < until_s:
            self.now_s, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        return (self.generated - before) / seconds

    def _after(self, seconds, action, *arguments):
        heapq.heappush(self._events, (self.now_s + seconds, next(self._order), action, arguments))

    def _reschedule(self):
        self._send(self.pool.schedule(self.now_s) if self.pool.needs_timer else ())
        self._after(_RESCHEDULE_S, self._reschedule)

    def _ask(self, client):
        prompt, answer = self._random.randint(*client.prompt), self._random.randint(*client.answer)
        request = ScheduledRequest(
            client.tenant, 1, self.now_s, weight=client.weight, input_tokens=prompt, max_tokens=answer
        )
        request.can_continue = client.can_continue
        self._enter(request, client)

    def _enter(self, request, client):
        self._clients[request], request.pays_per_token = client, not self.pool.covers(request, self.now_s)
        self._send(self.pool.enter(request, self.now_s))

    def _send(self, requests):
        for request in requests:
            self._after(_NETWORK_S, self._resume if request.preempted_for else self._receive, request)

    def _resume(self, request):
        self.preempted.append(request)
        if sequence := self._sequences.pop(request, None):
            self.batch.abort(sequence)
        rest = {"input_tokens": request.context_tokens, "max_tokens": request.max_tokens - request.progress.tokens}
        resumed = request.fresh_copy(arrived_s=self.now_s, is_resumed=True, preemptions=request.preemptions + 1, **rest)
        self._enter(resumed, self._clients.pop(request))

    def _receive(self, request):
        prompt = request.input_tokens * self._clients[request].density
        self._sequences[request] = Sequence(
            prompt, request.max_tokens, lambda: request.preempted_for or self._token(request)
        )
        self.batch.add(self._sequences[request])
        if not self._is_stepping:
            self._begin_step()

    def _begin_step(self):
        self._is_stepping = bool(self.batch.running or self.batch.waiting)
        if self._is_stepping:
            self._after(self.batch.schedule(), self._end_step)

    def _end_step(self):
        self.batch.finish_step()
        self._begin_step()

    def _token(self, request):
        self.generated += 1
        request.note_output(request.progress.tokens + 1, self.now_s)
        if request.progress.tokens == request.max_tokens:
            request.used, client = (request.counted_input, request.max_tokens), self._clients.pop(request)
            client.done.append(request)
            del self._sequences[request]
            self.pool.leave(request, self.now_s)
            self._send(self.pool.schedule(self.now_s))
            self._after(_NETWORK_S + self._random.uniform(*client.pause_s), self._ask, client)
