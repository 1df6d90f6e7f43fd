"""Sends real batches to `slotbook up` in real time, and the same requests to a simulator with nothing in front."""

import asyncio
import json
import random
import time
from dataclasses import replace
from itertools import islice

import httpx

from loadtest.harness import Slotbook, Target, client, slotbook, wait_until
from loadtest.idle_time.beside import PROMPTS
from loadtest.load_client import Body, LoadClient, run_together
from loadtest.scoring import StreamResult, percentile
from loadtest.tables import print_table
from loadtest.traces.engines import EngineChoice

_SHAPE, _CONTEXT, _CHAT = "32b-h100", 4096, "/v1/chat/completions"
_REQUESTS, _PROBES, _PROBE_TOKENS, _RATE = 320, 20, 16, 25


def measure() -> None:
    """Takes about two and a half minutes."""
    choice, bodies = EngineChoice(_SHAPE, "engine"), _bodies("batch", _REQUESTS)
    bare = replace(choice.simulated("m", 0), context=_CONTEXT)
    with (
        bare.alone() as engine,
        slotbook({"models": [replace(bare, costs=choice.costs(0)).config()]}, "--simulate=1") as server,
    ):
        server.wait_for_profiles()
        with client(server.url, server.key) as night:
            work = [_on_bare_engine(engine, bodies), asyncio.to_thread(_as_batch, night, bodies)]
            bare_s, batch_s = run_together("throughput", work)
            times = [f"{bare_s:.1f} s", f"{batch_s:.1f} s", f"{bare_s / batch_s:.3f}"]
            print_table((f"{_REQUESTS} requests on the bare engine", "as a batch", "ratio"), [times])
            _measure_first_tokens(server, night)


def _measure_first_tokens(server: Slotbook, night: httpx.Client) -> None:
    seat_key, rows = server.tenant("seat"), []
    server.book_seat(seat_key, "m", tokens_per_s=_RATE, streams=1).raise_for_status()
    for case in ("without", "with"):
        if case == "with":
            _submit(night, _bodies("beside", 4 * _REQUESTS))
            time.sleep(3)
        targets = (server.target("m", key) for key in (server.key, seat_key))
        spot, seat = run_together(case, [_probe(target, f"{case} {target.key}") for target in targets])
        kept = sum(one.tier == "seat" and one.meets_promise(_RATE) for one in seat)
        waits = (f"{percentile((one.wait_s for one in spot), percent):.3f} s" for percent in (50, 95))
        rows.append([case, *waits, f"{kept} of {len(seat)}"])
    print_table(("batch", "spot's first token, p50", "p95", "seat's promises kept"), rows)


def _bodies(seed: str, count: int) -> list[Body]:
    return [turn.body() | {"ignore_eos": True} for turn in islice(PROMPTS["short"].turns(seed), count)]


async def _on_bare_engine(engine: Target, bodies: list[Body]) -> float:
    async with LoadClient(engine) as sender:
        began_s = time.perf_counter()
        await asyncio.gather(*map(sender.stream, bodies))
        assert not sender.errors, sender.errors
        return time.perf_counter() - began_s


def _as_batch(night: httpx.Client, bodies: list[Body]) -> float:
    """Returns the time from the start of the upload until the results are there."""
    began_s, path = time.perf_counter(), _submit(night, bodies)
    wait_until(lambda: night.get(path).json()["status"] == "completed", every_s=0.1)
    assert night.get(path).json()["request_counts"]["completed"] == len(bodies)
    return time.perf_counter() - began_s


def _submit(night: httpx.Client, bodies: list[Body]) -> str:
    lines = (
        {"custom_id": str(n), "url": _CHAT, "method": "POST", "body": body | {"model": "m"}}
        for n, body in enumerate(bodies)
    )
    content = "\n".join(map(json.dumps, lines)).encode()
    file = night.post(
        "/files", data={"purpose": "batch"}, files={"file": ("requests.jsonl", content)}
    ).raise_for_status()
    terms = {"input_file_id": file.json()["id"], "endpoint": _CHAT, "completion_window": "24h"}
    return f"/batches/{night.post('/batches', json=terms).raise_for_status().json()['id']}"


async def _probe(target: Target, seed: str) -> list[StreamResult]:
    """Sends prompts of the same lengths in each case, with other words, so that none is cached."""
    sizes, words, results = PROMPTS["short"].turns("probe"), PROMPTS["short"].turns(seed), []
    async with LoadClient(target) as sender:
        for size, turn in islice(zip(sizes, words, strict=False), _PROBES):
            await asyncio.sleep(random.Random(turn.blocks[0]).uniform(0, 1))
            probe = replace(size, blocks=(*turn.blocks, *size.blocks), answer_tokens=_PROBE_TOKENS)
            results.append(await sender.stream(probe.body() | {"ignore_eos": True}))
    return results
