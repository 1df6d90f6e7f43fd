"""Reads the requests of a trace, or draws ones like them, and deals them out to the clients."""

import itertools
import json
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import NormalDist

from loadtest.tables import read_csv, read_lines
from loadtest.workload import BLOCK_TOKENS, Turn

SEATS, SPOT_STREAMS = 4, 32
RATE = 40
"""Each seat is booked with one stream of this many tokens a second."""
CONTEXT = 32_768

_LEAST_TURNS, _LONGEST_PROMPT = 3, 30_000
_DRAWN = 2000

Conversation = Sequence[Turn]


@dataclass(frozen=True)
class Workload:
    """A kind of traffic, and the size of the seats that are booked for it."""

    name: str
    prompt_tokens: int
    requests_per_minute: float
    kept_share: float
    """At least this share of the seats' requests should keep the rate."""
    conversations: Sequence[Conversation]

    def deal(self, seed: int) -> list[Iterator[Turn]]:
        """Returns each client's requests, the seats' first. When the trace runs out it begins again with new text."""
        order, clients = random.Random(seed).sample(self.conversations, len(self.conversations)), SEATS + SPOT_STREAMS

        def turns(client: int) -> Iterator[Turn]:
            for repeat, place in (divmod(number, len(order)) for number in itertools.count(client, clients)):
                for turn in order[place]:
                    yield replace(turn, blocks=tuple(hash((repeat, block)) for block in turn.blocks))

        return [turns(client) for client in range(clients)]


def chat(path: Path | None = None) -> Workload:
    """Takes Azure's trace of chat. It does not say which requests share a prefix, so none does."""
    if path:
        lengths = read_csv(path, {"ContextTokens": _count, "GeneratedTokens": _count})
    else:
        rng, prompt, answer = random.Random(0), _quantiles(1020, 2735, 4142), _quantiles(129, 424, 601)
        lengths = [(prompt(rng), answer(rng)) for _ in range(10 * _DRAWN)]
    fresh = itertools.count()
    turns = [Turn(prompt, answer, _extended((), prompt, fresh)) for prompt, answer in lengths if prompt < CONTEXT]
    return Workload("chat", 8000, 2, 0.97, _usable([[turn] for turn in turns], 1, path))


def long_conversations(path: Path | None = None) -> Workload:
    """Takes Mooncake's trace of conversations, and keeps those with at least three turns under 30,000 tokens."""
    found = _conversations(_read_turns(path)) if path else _drawn_conversations()
    return Workload("long", _LONGEST_PROMPT, 1, 0.95, _usable(found, _LEAST_TURNS, path))


def in_order(path: Path) -> list[tuple[int, Turn]]:
    """Returns all of Mooncake's requests that fit the context as they came, each with its conversation's number."""
    turns = list(_read_turns(path))
    numbers = {id(turn): number for number, found in enumerate(_conversations(iter(turns)), 1) for turn in found}
    fitting = (turn for turn in turns if turn.answer_tokens and turn.prompt_tokens + turn.answer_tokens <= CONTEXT)
    return [(numbers[id(turn)], turn) for turn in fitting]


WORKLOADS = {"chat": chat, "long": long_conversations}


def load(trace: str) -> Workload:
    """Takes a workload's name, which draws its requests, or the path of a trace, whose format tells which it is."""
    if trace in WORKLOADS:
        return WORKLOADS[trace]()
    first = next((line.strip() for line in read_lines(Path(trace)) if line.strip()), "")
    return (long_conversations if first.startswith("{") else chat)(Path(trace))


def _read_turns(path: Path) -> Iterator[Turn]:
    for number, line in enumerate(read_lines(path), 1):
        if line.strip():
            try:
                row = json.loads(line)
                turn = Turn(_count(row["input_length"]), _count(row["output_length"]), tuple(map(int, row["hash_ids"])))
                if len(turn.blocks) != math.ceil(turn.prompt_tokens / BLOCK_TOKENS):
                    raise ValueError(f"there must be one of hash_ids for every {BLOCK_TOKENS} tokens")
            except (ValueError, KeyError, TypeError) as error:
                raise SystemExit(f"Line {number} of {path} has a wrong or missing value: {error}") from None
            yield turn


def _conversations(turns: Iterator[Turn]) -> list[list[Turn]]:
    """A request continues the conversation whose last prompt it begins with, apart from that one's last block.

    That block is seldom full, so it changes as text is added. The first block tells nothing, as it is a system prompt.
    """
    found: list[list[Turn]] = []
    by_last_block: dict[int, list[Turn]] = {}
    for turn in turns:
        known = next((block for block in reversed(turn.blocks) if block in by_last_block), None)
        if known is None:
            found.append(conversation := [])
        else:
            conversation = by_last_block.pop(known)
        conversation.append(turn)
        if len(turn.blocks) > 2:
            by_last_block[turn.blocks[-2]] = conversation
    return found


def _drawn_conversations() -> Iterator[list[Turn]]:
    """Each begins with a prompt like any in the trace. A turn adds the last answer and a question of a block or so."""
    rng, fresh = random.Random(0), itertools.count(1)
    prompt, answer = _quantiles(6909, 27_398, 85_402), _quantiles(350, 597, 1124)
    for _ in range(_DRAWN):
        tokens, turns = prompt(rng), list[Turn]()
        for _ in range(rng.randint(_LEAST_TURNS, 2 * _LEAST_TURNS)):
            shared = turns[-1].blocks[: turns[-1].prompt_tokens // BLOCK_TOKENS] if turns else (0,)
            turns.append(Turn(tokens, answer(rng), _extended(shared, tokens, fresh)))
            tokens += turns[-1].answer_tokens + rng.randint(1, 2 * BLOCK_TOKENS)
        yield turns


def _extended(blocks: tuple[int, ...], tokens: int, fresh: Iterator[int]) -> tuple[int, ...]:
    return (*blocks, *itertools.islice(fresh, math.ceil(tokens / BLOCK_TOKENS) - len(blocks)))


def _usable(found: Iterable[Conversation], least_turns: int, path: Path | None) -> list[list[Turn]]:
    """Leaves out the turns that are too long or empty, and cuts each answer to the context."""
    cut = (
        [
            replace(turn, answer_tokens=min(turn.answer_tokens, CONTEXT - turn.prompt_tokens))
            for turn in turns
            if 0 < turn.prompt_tokens < _LONGEST_PROMPT and turn.answer_tokens
        ]
        for turns in found
    )
    if not (usable := [turns for turns in cut if len(turns) >= least_turns]):
        raise SystemExit(f"{path} has no conversation with {least_turns} or more turns under {_LONGEST_PROMPT} tokens.")
    return usable


def _quantiles(p50: int, p90: int, p99: int) -> Callable[[random.Random], int]:
    """Returns a function that draws lengths with these percentiles. They are log-normal on either side of the 90th."""
    at_90, at_99 = NormalDist().inv_cdf(0.9), NormalDist().inv_cdf(0.99)

    def draw(rng: random.Random) -> int:
        deviations = rng.gauss()
        if deviations < at_90:
            return math.ceil(p50 * math.pow(p90 / p50, deviations / at_90))
        return math.ceil(p90 * math.pow(p99 / p90, (deviations - at_90) / (at_99 - at_90)))

    return draw


def _count(value: str | int) -> int:
    if not str(value).isdecimal():
        raise ValueError(f"{value!r} is not a count of tokens")
    return int(value)
