"""Checks a real engine through the public API: its memory, the step model's error, and a seat under a flood."""

import asyncio
import itertools
import math
import statistics
import time
from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter

from cluster.cli.trial.report import Finding, Verdict
from cluster.cli.trial.server import MODEL, Refused, Server, Timing, random_prompt, until
from cluster.common.units import format_size
from cluster.perf.step_model import DECODE_MARGIN, PREFILL_MARGIN, StepModel
from cluster.protocol.devices import TOLERANCE_BYTES
from cluster.protocol.verification import Profile

FLOOD_S = 40
DECODE_S = 2
"""Steps are timed for about this long, beside which a client's delays do not count."""
_MOST_PROMPT_S = 5
_MOST_FLOODING = 256
_KEPT = 0.95
_SEAT_TOKENS = 64


class EngineChecks:
    """Each check returns its finding. They must run in this order."""

    _engine: Any
    _model: StepModel
    _profile: Profile

    def __init__(self, server: Server) -> None:
        self._server = server

    async def memory(self) -> Finding:
        engine = self._engine = await until(self._read_engine)
        shown = ("engine", "build", "context", "slots", "kv_tokens", "estimated_bytes", "memory_bytes", "start_s")
        estimated, measured = engine["estimated_bytes"], engine["memory_bytes"]
        detail = f"{engine['build']} was estimated at {format_size(estimated)}, and takes {format_size(measured)}"
        fits = measured <= estimated + TOLERANCE_BYTES
        return Finding("ok" if fits else "failed", detail, {name: engine[name] for name in shown})

    async def profile(self) -> Finding:
        async def read() -> Any:
            return (engine := await self._read_engine()) and engine["profile"]

        began_s, measured = time.monotonic(), await until(read)
        self._profile = TypeAdapter(Profile).validate_python(measured)
        self._model, seconds = StepModel.fit(self._profile), round(time.monotonic() - began_s)
        detail = f"one stream gets {1 / self._model.step_s(1):.0f} tokens/s; measuring took {seconds} s"
        return Finding("ok", detail, {"seconds": seconds, "profile": measured})

    async def step_model(self) -> Finding:
        """Times batches, contexts and prompts of sizes that lie between those in the profile."""
        key, slots, words = await self._server.new_tenant("timing"), self._engine["slots"], self._longest_words()
        several = min(3, slots, max(1, self._engine["kv_tokens"] // (2 * words)))
        batches = dict.fromkeys([(min(3, slots), 8), (math.ceil(slots * 3 / 4), 8), (several, words // 2)])
        steps = [await self._time_steps(key, *batch) for batch in batches]
        prompts = [await self._time_prompt(key, size) for size in (words // 3, words * 3 // 4)]
        step_error, prompt_error = (max(point["error"] for point in points) for points in (steps, prompts))
        detail = f"at worst, steps took {step_error:+.0%} and prompts {prompt_error:+.0%} against the prediction"
        # Live streams correct the model, so an error beyond its margins is not yet a broken promise.
        is_within = 1 + step_error <= DECODE_MARGIN and 1 + prompt_error <= PREFILL_MARGIN
        return Finding("ok" if is_within else "note", detail, {"steps": steps, "prompts": prompts})

    async def seat(self) -> Finding:
        """Books one stream, and sends it requests while another tenant keeps twice the slots busy or waiting."""
        server, words = self._server, min(2000, self._longest_words() // 2)
        holder, flooder = await server.new_tenant("seat"), await server.new_tenant("flood")
        booking = await self._book(words)
        flood: list[Timing] = []

        async def keep_flooding(size: int) -> None:
            while True:
                with suppress(Refused):
                    flood.append(await server.stream(flooder, random_prompt(size), _SEAT_TOKENS))
                await asyncio.sleep(0.05)

        sizes = itertools.islice(
            itertools.cycle([8, 8, words // 4, words]), min(2 * self._engine["slots"], _MOST_FLOODING)
        )
        flooding, seat, began_s = [asyncio.create_task(keep_flooding(size)) for size in sizes], [], time.monotonic()
        try:
            while time.monotonic() - began_s < FLOOD_S:
                await asyncio.sleep(0.2)
                seat.append(await server.stream(holder, random_prompt(words // 16 + 1), _SEAT_TOKENS))
        finally:
            for task in flooding:
                task.cancel()
        flood_rate = round(sum(timing.output_tokens for timing in flood) / (time.monotonic() - began_s), 1)
        statement = await server.call("GET", f"bookings/{booking}/statement")
        promised, delivered = statement["promised"], statement["delivered"]
        kept = delivered["served_requests"] - delivered["missed_requests"]
        figures = {
            **{f"promised_{name}": promised[name] for name in ("tokens_per_s", "first_token_s")},
            **{name: delivered[name] for name in ("requests", "missed_by_reason", "overflowed_by_reason")},
            "slowest_tokens_per_s": round(1 / max(1e-6, *(timing.step_s for timing in seat)), 1),
            "latest_first_token_s": round(max(timing.first_token_s for timing in seat), 3),
            "flood_streams": len(flooding),
            "flood_tokens_per_s": flood_rate,
        }
        detail = f"{kept} of {len(seat)} requests got {promised['tokens_per_s']:g} tokens/s in time"
        verdict: Verdict = "failed" if kept < _KEPT * len(seat) else "ok" if flood else "note"
        return Finding(verdict, f"{detail}, beside {flood_rate:g} tokens/s of spot work", figures)

    async def _read_engine(self) -> Any:
        devices = (await self._server.call("GET", "devices"))["data"]
        return next((one for device in devices for one in device["engines"] if one["state"] == "ready"), None)

    def _longest_words(self) -> int:
        """Returns the length of the longest profiled prompt that is quick to read."""
        samples = self._profile.prompts
        return max([samples[0].tokens, *(sample.tokens for sample in samples if sample.seconds < _MOST_PROMPT_S)])

    async def _time_steps(self, key: str, batch: int, words: int) -> dict[str, float]:
        tokens = max(8, min(round(DECODE_S / self._model.step_s(batch)), self._engine["context"] // 4))
        prompts = [random_prompt(words) for _ in range(batch)]
        for count in (1, tokens):  # Once the prompts are cached, all the streams begin together.
            timings = await asyncio.gather(*(self._server.stream(key, prompt, count) for prompt in prompts))
        context = sum(timing.input_tokens + timing.output_tokens // 2 for timing in timings)
        seconds = statistics.median(timing.step_s for timing in timings)
        return _point(seconds, self._model.step_s(batch, context), sequences=batch, context_tokens=context)

    async def _time_prompt(self, key: str, words: int) -> dict[str, float]:
        timings = [await self._server.stream(key, random_prompt(words), 1) for _ in range(3)]
        tokens, model = timings[0].input_tokens, self._model
        predicted_s = model.prefill_s(tokens) + model.prefill_steps(tokens) * model.step_s(1)
        return _point(statistics.median(timing.first_token_s for timing in timings), predicted_s, tokens=tokens)

    async def _book(self, words: int) -> str:
        """Books the fastest seat that is on sale, from half of one stream's speed down, and waits for it to begin."""
        terms = {"kind": "seat", "model": MODEL, "tenant": "seat", "duration": "15m", "prompt_tokens": words + 100}
        for share in (2, 4, 8, 16):
            try:
                rate = round(1 / self._model.step_s(1) / share, 2)
                booking = str((await self._server.call("POST", "bookings", tokens_per_s=rate, **terms))["id"])
                break
            except Refused as error:
                refusal = error
        else:
            raise refusal

        async def is_active() -> bool:
            return bool((await self._server.call("GET", f"bookings/{booking}"))["state"] == "active")

        await until(is_active)
        return booking


def _point(seconds: float, predicted_s: float, **size: int) -> dict[str, float]:
    error = round(seconds / predicted_s - 1, 3)
    return {**size, "seconds": round(seconds, 5), "predicted_s": round(predicted_s, 5), "error": error}
