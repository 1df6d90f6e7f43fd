"""Replays workloads in real time, all at once: as the models of one `slotbook up`, and on bare engines."""

import asyncio
import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from loadtest.harness import Slotbook, Target, slotbook
from loadtest.load_client import LoadClient, in_background, run_together
from loadtest.traces.engines import SLOTS, EngineChoice
from loadtest.traces.outcome import Outcome
from loadtest.traces.replay import Replay, tenant
from loadtest.traces.workloads import RATE, SEATS, SPOT_STREAMS, Workload


@dataclass(frozen=True)
class Case:
    workload: Workload
    choice: EngineChoice
    seed: int

    @property
    def name(self) -> str:
        """The case's model has this name."""
        return f"{self.workload.name}-{self.choice.shape}-{self.choice.mode}-{self.seed}"


Results = dict[int | None, Outcome]
"""Holds a case's outcome through Slotbook under None, and those on the bare engine under their spot streams."""


def replay_all(
    cases: Sequence[Case], duration_s: float, bare_streams: Callable[[Case, int], Iterable[int]]
) -> dict[str, Results]:
    """Returns each case's results by its name.

    `bare_streams` is told how many seats a case has sold, and gives the spot streams of each of its bare engines.
    """
    with ExitStack() as stack:
        providers = [case.name for case in cases if case.choice.mode != "engine"]
        config = {"models": [_model(case, stack) for case in cases]}
        # A replica with seats has its device to itself.
        server = stack.enter_context(slotbook(config, f"--simulate={len(cases) - len(providers)}"))
        for name, took_s in server.wait_for_profiles(providers).items():
            print(f"{name}: seats were on sale {took_s:.0f} s after the cluster was ready", flush=True)
        runs: dict[tuple[str, int | None], tuple[Replay, dict[str, Target]]] = {}
        tenants = [tenant(number) for number in range(SEATS + 1)]
        keys_of = {case.name: {who: server.tenant(f"{case.name}-{who}") for who in tenants} for case in cases}
        promises: dict[str, list[float]] = {case.name: [] for case in cases}
        # The cases take turns, or a seat that did not fit would take the device of a case that had no seat yet.
        for number, case in itertools.product(range(SEATS), cases):
            if len(sold := promises[case.name]) == number:
                sold += _book(server, case, keys_of[case.name][tenant(number)])
        for case in cases:
            keys, promised_s = keys_of[case.name], promises[case.name]
            targets = {who: server.target(case.name, key) for who, key in keys.items()}
            runs[case.name, None] = Replay(case.workload, case.seed, promised_s, SPOT_STREAMS), targets
            for streams in set(bare_streams(case, len(promised_s))):
                engine = stack.enter_context(case.choice.simulated(case.name, case.seed).alone())
                replay = Replay(case.workload, case.seed, [None] * len(promised_s), streams)
                runs[case.name, streams] = replay, dict.fromkeys(keys, engine)
        outcomes = run_together("Replays", [_run(*run, duration_s) for run in runs.values()])
    results: dict[str, Results] = {case.name: {} for case in cases}
    for (name, which), outcome in zip(runs, outcomes, strict=True):
        results[name][which] = outcome
    return results


def _model(case: Case, stack: ExitStack) -> dict[str, Any]:
    """Returns a model's configuration, and starts its provider. Slotbook adds its own flags to an engine's."""
    choice, simulated = case.choice, case.choice.simulated(case.name, case.seed)
    config = replace(simulated, costs=choice.costs(case.seed)).config()
    if choice.mode == "engine":
        return config
    dialect = "openai" if choice.mode == "silent-provider" else "vllm"
    provider = {
        "url": stack.enter_context(simulated.alone()).url,
        "dialect": dialect,
        "slots": SLOTS,
        "exclusive": True,
    }
    return {key: config[key] for key in ("name", "context", "prices")} | {"providers": [provider]}


def _book(server: Slotbook, case: Case, key: str) -> list[float]:
    """Books a seat, and returns its promised time to the first token, or nothing if there is no room."""
    size = {"prompt_tokens": case.workload.prompt_tokens, "requests_per_minute": case.workload.requests_per_minute}
    answer = server.book_seat(key, case.name, tokens_per_s=RATE, **size).json()
    if not (error := answer.get("error")):
        return [answer["first_token_s"]]
    refusal = f"{case.name}: a seat was refused: {error['message']}"
    if error["code"] not in ("no_capacity", "seat_too_large"):
        raise SystemExit(refusal)
    print(refusal, flush=True)
    return []


async def _run(replay: Replay, targets: dict[str, Target], duration_s: float) -> Outcome:
    async def keep_asking(number: int) -> None:
        target = targets[tenant(number)]
        # Slotbook gives each tenant a prefix cache of its own, and so the clients of a bare engine do the same.
        fields = {} if target.process else {"cache_salt": tenant(number)}
        async with LoadClient(target) as sender:
            for pause_s, turn in replay.turns(number):
                await asyncio.sleep(pause_s)
                body = turn.body() | fields
                if not (result := replay.begin(number, turn, time.perf_counter())):
                    return
                await sender.stream(body, timeout_s=None, result=result)

    async with in_background(map(keep_asking, replay.clients)):
        await asyncio.sleep(duration_s)
        replay.end(time.perf_counter())
        while not replay.is_over(time.perf_counter()):
            await asyncio.sleep(0.5)
    return replay.outcome(duration_s, time.perf_counter())
