"""Runs the flood on each kind of target.

Simulators mostly wait for timers, so their floods run side by side. Whatever needs a core runs alone.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import psutil

from loadtest import peers
from loadtest.flood.curves import Curve
from loadtest.flood.reference import search
from loadtest.flood.trial import WARM_UP_S, Trial, requests, seconds
from loadtest.harness import Slotbook, Target, free_port, serving, slotbook
from loadtest.load_client import run_together
from loadtest.scoring import FloodOutcome

_SIMULATORS_FOR_A_SEARCH = 4


@dataclass
class CurveResults:
    """Everything that has been measured on one curve so far."""

    curve: Curve
    outcomes: dict[str, FloodOutcome] = field(default_factory=dict)
    """The outcome of each flood, by the name of its target or lending case."""
    limit: int | None = None
    """The number of spot streams that the search for the best constant limit found."""
    litellm_limit: int | None = None
    delivered: Any = None
    """What Slotbook's own statement says that the seat was delivered."""
    command: list[str] = field(default_factory=list)
    """The engine's command line as Slotbook started it, so that the other targets get the same engine."""


def on_slotbook(group: Sequence[CurveResults], count: int) -> None:
    """Floods Slotbook until each seat has sent `count` requests. With 0 it only learns the engines' command lines."""
    config = {"models": [results.curve.config() for results in group]}
    # A replica with seats has its device to itself.
    flags = [f"--simulate={len(group)}"] if group[0].curve.costs else []
    with slotbook(config, *flags) as server:
        for results in group:
            results.command = psutil.Process(server.engines(results.curve.name)[0]["pid"]).cmdline()
        if not count:
            return
        server.wait_for_profiles()
        seat_key, spot_key = server.tenant("seat"), server.tenant("spot")
        bookings = [book(server, seat_key, results.curve) for results in group]
        trials = [
            Trial(one.curve, server.target(one.curve.name, seat_key), server.target(one.curve.name, spot_key))
            for one in group
        ]
        outcomes = run_together("slotbook", [trial.run(requests(count)) for trial in trials])
        for results, booking, outcome in zip(group, bookings, outcomes, strict=True):
            results.outcomes["slotbook"] = outcome
            results.delivered = server.operator.get(f"{booking}/statement").raise_for_status().json()["delivered"]


def book(server: Slotbook, key: str, curve: Curve, streams: int = 1) -> str:
    """Books a seat at the curve's rate, waits until it is active, and returns its path in the API."""
    answer = server.book_seat(key, curve.name, tokens_per_s=curve.rate, streams=streams, **curve.seat_size)
    if answer.is_error:
        raise SystemExit(f"The seat on {curve.name} was refused: {answer.text}")
    return f"/bookings/{answer.json()['id']}"


def find_references(group: Sequence[CurveResults], count: int) -> None:
    with ExitStack() as stack:
        searches = []
        for results in group:
            at_once = _SIMULATORS_FOR_A_SEARCH if results.curve.costs else 1
            engines = [stack.enter_context(_engine(results)) for _ in range(at_once)]
            searches.append(search(results.curve, engines, count))
        for results, (limit, outcome) in zip(group, run_together("reference", searches), strict=True):
            results.limit, results.outcomes["reference"] = limit, outcome


def without_limits(rows: Sequence[tuple[CurveResults, str]], duration_s: float) -> None:
    """Floods targets that limit nothing. Each row pairs a curve's results with "direct" or "vllm-router"."""
    with ExitStack() as stack:
        trials = []
        for results, name in rows:
            engine = stack.enter_context(_engine(results))
            target = engine if name == "direct" else stack.enter_context(peers.vllm_router(engine))
            trials.append(Trial(results.curve, target, target).run(seconds(duration_s)))
        for (results, name), outcome in zip(rows, run_together("without limits", trials), strict=True):
            results.outcomes[name] = outcome


def on_litellm(results: CurveResults, name: str, limits: Mapping[str, int], duration_s: float) -> None:
    """Floods LiteLLM. The engine gets two names there, so that a limit on the flood's name leaves the seat's free."""
    with _engine(results) as engine, peers.litellm({"seat": engine, "spot": engine}, limits) as targets:
        # LiteLLM takes longer than the others to settle: its first requests import much of it, and the rest pile up.
        trial = Trial(results.curve, targets["seat"], targets["spot"], warm_up_s=2 * WARM_UP_S)
        (results.outcomes[name],) = run_together(name, [trial.run(seconds(duration_s))])


@contextmanager
def _engine(results: CurveResults) -> Iterator[Target]:
    """Runs the curve's engine with nothing in front of it."""
    if results.curve.costs:
        with results.curve.simulated.alone() as target:
            yield target
        return
    port, command = free_port(), list(results.command)
    command[command.index("--host") + 1] = "127.0.0.1"
    with serving([*command, "--port", str(port)], port, "/health"):
        # llama.cpp closes the connection after a stream without saying so.
        yield Target(f"http://127.0.0.1:{port}", results.curve.name, keeps_connections=False)
