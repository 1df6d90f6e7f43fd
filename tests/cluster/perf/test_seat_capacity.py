"""These tests hold what `SeatCapacity` sells against the arithmetic of an engine whose costs are known."""

import random
import re
from dataclasses import dataclass, replace

import pytest

from cluster.booking.seats import misfit
from cluster.config.schema import CapacityConfig
from cluster.perf.seat_capacity import SeatCapacity
from cluster.perf.step_model import StepModel
from cluster.protocol.booking import Seat
from tests.support.builders import profile

CHAT = Seat(40, prompt_tokens=8000, requests_per_minute=2)
LONG = Seat(40, prompt_tokens=30_000, requests_per_minute=1)


@dataclass(frozen=True)
class Engine:
    """By default it has the costs of a 32B model on an H100."""

    base_s: float = 0.014
    sequence_s: float = 0.0001
    prompt_token_s: float = 0.00013
    context_token_s: float = 85e-9
    slots: int = 64
    context: int = 32_768
    kv_tokens: int | None = None

    @property
    def capacity(self):
        speeds = {n: 1 / (self.base_s + n * self.sequence_s) for n in (1, 2, self.slots)}
        model = StepModel.fit(profile(speeds, 1 / self.prompt_token_s, self.context_token_s))
        return SeatCapacity(model, self.slots, self.context, self.kv_tokens, CapacityConfig().seat_margin_percent)

    @classmethod
    def drawn(cls, chance):
        costs = (usual * 4 ** chance.uniform(-1, 1) for usual in (0.014, 0.0002, 0.00013, 85e-9))
        slots, context = chance.choice([4, 16, 64]), chance.choice([2048, 32_768, 128_000])
        return cls(*costs, slots, context, chance.choice([None, context + 60_000]))


def a_seat(chance):
    size = chance.choice([None, None, 500, 8000, 30_000]), chance.choice([None, None, 0.5, 2, 30])
    rate, streams = chance.choice([5, 20, 40, 80]), chance.choice([1, 1, 1, 2, 6])
    return Seat(rate, streams, prompt_tokens=size[0], requests_per_minute=size[1])


def sell(capacity, wanted):
    sold = []
    for seat in map(capacity.sized, wanted):
        if not capacity.shortage([*sold, seat]):
            sold.append(capacity.promised(seat, [sold]))
    return sold


@pytest.mark.parametrize("base_s", [0.014, 0.016, 0.0175])
def test_a_32b_engine_sells_four_seats_for_chat_and_two_for_long_conversations(base_s):
    capacity = Engine(base_s).capacity
    assert len(sell(capacity, [CHAT] * 4)) == 4
    assert len(sell(capacity, [LONG] * 4)) == 2


@pytest.mark.parametrize("order", [(CHAT, LONG), (LONG, CHAT)])
def test_seats_for_chat_and_for_long_conversations_are_sold_together_in_either_order(order):
    assert len(sell(Engine().capacity, order)) == 2


@pytest.mark.parametrize(
    ("engine", "asked", "size"),
    [
        (Engine(), Seat(40), (8000, 2)),
        (Engine(), Seat(20, 4), (8000, 8)),
        (Engine(context=4000), Seat(40), (4000, 4)),
        (Engine(), Seat(40, prompt_tokens=30_000), (30_000, 1)),
        (Engine(), Seat(40, requests_per_minute=5), (8000, 5)),
        (Engine(prompt_token_s=0.007), Seat(40), (8000, 0.1)),  # A tenth of the engine's time.
    ],
)
def test_the_size_that_is_left_out_covers_chat_as_far_as_the_engine_can(engine, asked, size):
    seat = engine.capacity.sized(asked)
    assert (seat.prompt_tokens, seat.requests_per_minute) == size


@pytest.mark.parametrize(
    ("engine", "seats", "shortage"),
    [
        (Engine(slots=4), [Seat(1, 5)], "slots"),
        (Engine(context=4096), [CHAT], "context"),
        (Engine(kv_tokens=35_999), [CHAT] * 4, "kv_memory"),
        (Engine(kv_tokens=36_000, context=128_000), [CHAT] * 4, None),
        (Engine(), [replace(LONG, tokens_per_s=60)], "speed"),
        (Engine(), [CHAT, replace(CHAT, requests_per_minute=30)], "input"),
        (Engine(), [replace(CHAT, requests_per_minute=60)], "input"),
        (Engine(), [replace(CHAT, first_token_s=5), LONG], "first_token"),
    ],
)
def test_the_shortage_is_the_real_one(engine, seats, shortage):
    assert engine.capacity.shortage(list(map(engine.capacity.sized, seats))) == shortage


def test_no_more_streams_are_sold_than_were_measured():
    capacity = replace(Engine(slots=8).capacity, slots=64)
    assert [capacity.shortage([capacity.sized(Seat(1, streams))]) for streams in (8, 9)] == [None, "slots"]


def test_seats_without_a_size_fit_each_other_as_when_they_were_sold_and_keep_a_full_context():
    old = Seat(55, batch=4, input_tokens_per_s=190)
    capacity = Engine(kv_tokens=4 * 32_768).capacity
    assert capacity.shortage([old] * 4) is None
    assert capacity.shortage([*[replace(old, batch=8)] * 4, capacity.sized(Seat(1, prompt_tokens=1))]) == "kv_memory"
    assert Engine().capacity.shortage([*[old] * 4, capacity.sized(Seat(1, prompt_tokens=1))]) == "speed"


@pytest.mark.parametrize("seed", range(100))
def test_what_is_sold_can_be_kept_with_every_seat_at_its_limits(seed):
    chance = random.Random(seed)
    engine = Engine.drawn(chance)
    sold = sell(engine.capacity, [Seat(1), *(a_seat(chance) for _ in range(30))])
    streams = [seat for seat in sold for _ in range(seat.streams)]
    held = sum(min(seat.prompt_tokens + 1000, engine.context) for seat in streams)
    step_s = engine.base_s + engine.sequence_s * len(streams) + engine.context_token_s * held
    reading = [seat.input_tokens_per_s / seat.streams * engine.prompt_token_s for seat in streams]
    assert 0 < len(streams) <= engine.slots
    assert held <= (engine.kv_tokens or held)
    assert sum(reading) < 1
    for seat, own in zip(streams, reading, strict=True):
        assert min(0.95, 1 - sum(reading) + own) / step_s >= seat.tokens_per_s * 0.99999
        ahead = max((other.prompt_tokens for other in sold if other is not seat), default=0)
        assert (seat.prompt_tokens + ahead) * engine.prompt_token_s + step_s < seat.first_token_s
        assert seat.streams / engine.slots <= seat.share <= 1
    assert engine.capacity.shortage(sold) is None
    assert engine.capacity.shortage(chance.sample(sold, chance.randint(1, len(sold)))) is None


@pytest.mark.parametrize("seed", range(100))
def test_the_fastest_seat_is_exactly_the_fastest_that_is_sold(seed):
    chance = random.Random(seed)
    capacity = Engine.drawn(chance).capacity
    sold = sell(capacity, [a_seat(chance) for _ in range(3)])
    fastest = capacity.fastest(sold)
    assert capacity.shortage([*sold, capacity.sized(Seat(fastest + 0.01))])
    for rate in (fastest, fastest / 2) if fastest else ():
        assert capacity.shortage([*sold, capacity.sized(Seat(rate))]) is None


@pytest.mark.parametrize("seed", range(100))
def test_a_larger_seat_never_takes_a_smaller_share(seed):
    chance = random.Random(seed)
    capacity = Engine.drawn(chance).capacity
    seat = capacity.sized(a_seat(chance))
    for term in ("tokens_per_s", "streams", "prompt_tokens", "requests_per_minute"):
        assert capacity.sized(replace(seat, **{term: 2 * getattr(seat, term)})).share >= seat.share


def test_whatever_a_refusal_offers_fits():
    words = {
        "tokens/s": "tokens_per_s",
        "stream": "streams",
        "tokens": "prompt_tokens",
        "requests": "requests_per_minute",
    }
    offered = set()
    for chance in map(random.Random, range(200)):
        capacity = Engine.drawn(chance).capacity
        sold, wanted = sell(capacity, [a_seat(chance) for _ in range(6)]), a_seat(chance)
        found = misfit(capacity, wanted, [sold])
        assert bool(found) == bool(capacity.shortage([*sold, capacity.sized(wanted)]))
        for number, word in re.findall(
            r"at most ([\d.]+) (tokens/s|stream|tokens|requests)", found.advice if found else ""
        ):
            smaller = replace(wanted, **{words[word]: float(number) if "." in number else int(number)})
            assert capacity.shortage([*sold, capacity.sized(smaller)]) is None
            offered.add(word)
    assert offered == set(words)
