"""Runs a batch on one simulated engine, through the real scheduler on a fake clock: alone, and beside other tenants."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

from cluster.config.schema import CapacityConfig, GatewayConfig
from cluster.engines.simulator import shapes
from cluster.engines.simulator.batch import RunningBatch
from cluster.perf.seat_capacity import SeatCapacity
from cluster.perf.step_model import StepModel
from cluster.protocol.booking import Seat
from cluster.protocol.snapshot import Replica
from loadtest.fake_clock.clock import Clock
from loadtest.fake_clock.engine import Engine, Run
from loadtest.fake_clock.gateway import Gateway, booked_route
from loadtest.fake_clock.profile import measure_profile
from loadtest.scoring import StreamResult, percentile
from loadtest.traces.engines import SLOTS, EngineChoice
from loadtest.traces.workloads import CONTEXT
from loadtest.workload import BLOCK_TOKENS, Turn
from serve_app.scheduler.seat_terms import missed_s

SHAPES = ("8b-rtx3090", "32b-h100")
_DAY_S = 86_400
_OPEN_RUNS = SLOTS * 3 // 2
_SEAT_RATE = 25


class Prompts(NamedTuple):
    """The least and the most tokens of a kind of prompt, and of its answer."""

    prompt: tuple[int, int]
    answer: tuple[int, int]
    every_s: float
    """Other tenants send such a request this often, on average."""
    shared_tokens: int = 0
    """The prompts all begin with the same so many tokens."""

    def turns(self, seed: str) -> Iterator[Turn]:
        rng = random.Random(seed)
        shared = tuple(rng.getrandbits(60) for _ in range(self.shared_tokens // BLOCK_TOKENS))
        while True:
            tokens = rng.randint(*self.prompt)
            own = (rng.getrandbits(60) for _ in range(len(shared) * BLOCK_TOKENS, tokens, BLOCK_TOKENS))
            yield Turn(tokens, rng.randint(*self.answer), (*shared, *own))


PROMPTS = {
    "short": Prompts((100, 1000), (50, 400), every_s=4),
    "long": Prompts((8000, 20_000), (50, 400), every_s=20),
    "shared": Prompts((8300, 9000), (50, 400), every_s=8, shared_tokens=8192),
}


@dataclass
class Beside:
    """What the other tenants saw, in the order in which they asked."""

    spot: list[StreamResult]
    seat_requests: int
    seat_misses: int
    """So many of the seat's requests were late, were slow or overflowed."""
    batch_tokens_per_s: float


def throughput(shape: str, prompts: Prompts, duration_s: float) -> tuple[float, float]:
    """Returns the tokens a second of a batch through the scheduler, and on the bare engine with its queue full."""
    engine, gateway = _serving(shape, None)
    ours = _keep_sending(engine.clock, partial(gateway.send, can_continue=True, deadline_s=_DAY_S), prompts)
    bare = _engine(shape)
    theirs = _keep_sending(bare.clock, bare.send, prompts)
    engine.clock.run(duration_s)
    bare.clock.run(duration_s)
    return _tokens(ours) / duration_s, _tokens(theirs) / duration_s


def beside(shape: str, batch: Prompts | None, others: Prompts, duration_s: float, *, has_seat: bool) -> Beside:
    """Sends the same spot and seat requests at the same times, whether or not there is a batch."""
    engine, gateway = _serving(shape, others if has_seat else None)
    clock, send = engine.clock, partial(gateway.send, can_continue=True)
    batch_runs = _keep_sending(clock, partial(send, deadline_s=_DAY_S), batch) if batch else []
    spot, seat, rng = list[Run](), list[Run](), random.Random("arrivals")
    spot_turns, seat_turns, pauses = others.turns("spot"), others.turns("seat"), random.Random("pauses")

    def ask_as_spot() -> None:
        if clock.now_s < duration_s:
            spot.append(Run("spot", next(spot_turns), StreamResult(clock.now_s), lambda: None))
            send(spot[-1])
            clock.after(rng.expovariate(1 / others.every_s), ask_as_spot)

    def ask_on_seat() -> None:
        if clock.now_s < duration_s:
            turn = next(seat_turns)
            if not seat or seat[-1].result.ended_s:  # The seat has one stream.
                seat.append(Run("seat", turn, StreamResult(clock.now_s), lambda: None))
                send(seat[-1])
            clock.after(others.every_s * pauses.uniform(2.5, 3.5), ask_on_seat)

    clock.after(others.every_s, ask_as_spot)
    if has_seat:
        clock.after(others.every_s / 2, ask_on_seat)
    clock.run(duration_s)
    batch_tokens = _tokens(batch_runs)
    while not all(run.result.ended_s for run in (*spot, *seat)):
        clock.run(1)
    misses = sum(run.result.tier != "seat" or missed_s(gateway.attempts[run]) > 0 for run in seat)
    return Beside([run.result for run in spot], len(seat), misses, batch_tokens / duration_s)


def later_s(with_batch: Beside, without: Beside) -> float:
    """Returns the 95th percentile of how much later each spot request's first token came."""
    return percentile((one.wait_s - other.wait_s for one, other in zip(with_batch.spot, without.spot, strict=True)), 95)


def _engine(shape: str) -> Engine:
    """It has no noise, which would differ between two runs by more than what is to be measured."""
    return Engine(Clock(), RunningBatch(EngineChoice(shape, "engine").batch(0).settings, shapes.SHAPES[shape].costs))


@cache
def _replica(shape: str) -> Replica:
    profiled = EngineChoice(shape, "engine").batch(
        0
    )  # The profile does meet noise, so the scheduler's model has errors.
    kv_tokens = profiled.settings.kv_tokens
    profile = replace(measure_profile(profiled.settings, profiled.costs, CONTEXT), kv_tokens=kv_tokens)
    return Replica("a", SLOTS, "vllm", "m", kv_tokens=kv_tokens, profile=profile, weights_id="w")


def _serving(shape: str, seat_prompts: Prompts | None) -> tuple[Engine, Gateway]:
    replica, seats = _replica(shape), {}
    if seat_prompts:
        assert replica.profile
        margin = CapacityConfig().seat_margin_percent
        capacity = SeatCapacity(StepModel.fit(replica.profile), SLOTS, CONTEXT, replica.kv_tokens, margin)
        rate = int(60 / seat_prompts.every_s)
        wanted = Seat(_SEAT_RATE, 1, prompt_tokens=seat_prompts.prompt[1], requests_per_minute=rate)
        seats["seat"] = capacity.promised(capacity.sized(wanted), [[]])
    engine = _engine(shape)
    return engine, Gateway([engine], booked_route(replica, CONTEXT, seats, lends=True), GatewayConfig())


def _keep_sending(clock: Clock, send: Callable[[Run], object], prompts: Prompts) -> list[Run]:
    runs, turns = list[Run](), prompts.turns("batch")

    def send_next() -> None:
        runs.append(Run("batch", next(turns), StreamResult(clock.now_s), partial(clock.after, 0.01, send_next)))
        send(runs[-1])

    for _ in range(_OPEN_RUNS):
        send_next()
    return runs


def _tokens(runs: list[Run]) -> int:
    """Counts each prompt that was read and each token of an answer once, however often it was preempted."""
    return sum(run.turn.prompt_tokens + run.result.tokens for run in runs if run.result.tokens)
