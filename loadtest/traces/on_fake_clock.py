"""Replays a workload on a fake clock: through the real scheduler, or on the bare engine."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from cluster.config.schema import CapacityConfig, GatewayConfig
from cluster.perf.seat_capacity import SeatCapacity
from cluster.perf.step_model import StepModel
from cluster.protocol.booking import Seat
from cluster.protocol.snapshot import Replica
from loadtest.fake_clock.clock import Clock
from loadtest.fake_clock.engine import NETWORK_S, Engine, Run
from loadtest.fake_clock.gateway import Gateway, booked_route
from loadtest.fake_clock.profile import measure_profile
from loadtest.traces.engines import SLOTS, EngineChoice
from loadtest.traces.outcome import Outcome
from loadtest.traces.replay import Replay, tenant
from loadtest.traces.workloads import CONTEXT, RATE, SEATS, SPOT_STREAMS, Workload
from loadtest.workload import Turn

_INPUT_ERROR = 0.1
"""A simulated model has no tokenizer, so the gateway estimates each prompt's length from earlier ones."""


def through_slotbook(workload: Workload, choice: EngineChoice, seed: int, duration_s: float) -> Outcome:
    is_engine, has_reports = choice.mode == "engine", choice.mode != "silent-provider"
    profiled = choice.batch(seed + 1)  # The profile meets other noise than the replay does.
    settings = profiled.settings
    kv_tokens = settings.kv_tokens if has_reports and settings.kv_tokens < SLOTS * CONTEXT else None
    profile = replace(measure_profile(settings, profiled.costs, CONTEXT), kv_tokens=kv_tokens)
    capacity = SeatCapacity(StepModel.fit(profile), SLOTS, CONTEXT, kv_tokens, CapacityConfig().seat_margin_percent)
    seats = _sell(capacity, workload)
    replica = Replica("a", SLOTS, "vllm", "m", is_provider=not is_engine, kv_tokens=kv_tokens, profile=profile)
    replica = replace(replica, has_priorities=is_engine, weights_id="w" if has_reports else None)
    route = booked_route(replica, CONTEXT, {tenant(number): seat for number, seat in enumerate(seats)}, lends=True)
    engine = Engine(Clock(), choice.batch(seed))
    gateway = Gateway([engine], route, GatewayConfig(), has_reports=has_reports)
    replay = Replay(workload, seed, [seat.first_token_s for seat in seats], SPOT_STREAMS)
    return _run(replay, engine.clock, partial(gateway.send, can_continue=True, input_error=_INPUT_ERROR), duration_s)


def on_bare_engine(
    workload: Workload, choice: EngineChoice, seed: int, duration_s: float, seats: int, spot_streams: int
) -> Outcome:
    engine = Engine(Clock(), choice.batch(seed))
    return _run(Replay(workload, seed, [None] * seats, spot_streams), engine.clock, engine.send, duration_s)


def _sell(capacity: SeatCapacity, workload: Workload) -> list[Seat]:
    wanted = Seat(RATE, 1, prompt_tokens=workload.prompt_tokens, requests_per_minute=workload.requests_per_minute)
    sold: list[Seat] = []
    while len(sold) < SEATS:
        seat = capacity.promised(capacity.sized(wanted), [sold])
        if capacity.shortage([*sold, seat]):
            break
        sold.append(seat)
    return sold


def _run(replay: Replay, clock: Clock, send: Callable[[Run], object], duration_s: float) -> Outcome:
    def take_next(client: int, turns: Iterator[tuple[float, Turn]]) -> None:
        pause_s, turn = next(turns)
        clock.after(pause_s + NETWORK_S, ask, client, turns, turn)

    def ask(client: int, turns: Iterator[tuple[float, Turn]], turn: Turn) -> None:
        if result := replay.begin(client, turn, clock.now_s):
            send(Run(tenant(client), turn, result, partial(take_next, client, turns)))

    for client in replay.clients:
        take_next(client, replay.turns(client))
    clock.run(duration_s)
    replay.end(clock.now_s)
    while not replay.is_over(clock.now_s):
        clock.run(1)
    return replay.outcome(duration_s, clock.now_s)
