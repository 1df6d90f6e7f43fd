"""Measures a replica's profile, to which the step model is fitted.

It times steps at several batch sizes, then uncached prompts of growing length, then a prompt beside a running stream,
then steps with long contexts, and last one prompt that nearly fills the context. It needs only streamed chats, and
assumes nothing of the tokenizer or the cache. Each measurement is separate, so that little is lost when it has to give
way to a tenant.
"""

import asyncio
import math
import time
from bisect import bisect_left
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Any

from cluster.common.errors import Invalid
from cluster.engines.dialects.registry import DIALECT_ADAPTERS
from cluster.perf.step_model import StepModel
from cluster.protocol.snapshot import Replica
from cluster.protocol.verification import Profile, PromptSample, StepSample
from serve_app.health.canary import CanaryFailed, CanaryResult, send_canary
from serve_app.health.prompt_series import PREFILL_BUDGET_S, PromptSeries
from serve_app.health.timings import SharedSteps, prefill_steps, shared_steps, steps_within
from serve_app.routing.upstreams import Upstreams

_LONG_ENOUGH_S = 0.25
"""Steps are timed for at least this long, so that a measurement is precise on a GPU and brief on a CPU."""
_FEWEST_TOKENS, _MOST_TOKENS = 8, 512
_LONG_SEQUENCES = 8
_LAST_PROMPT_S, _PROFILE_S = 50, 140
"""The last prompt is cut to take no longer than the first time, and to end the whole profile within the second."""
_ENDLESS_PROMPT = "Count from 1 to 1000."


class Profiler:
    """Keeps the measurements that have been taken of one replica, until they make up a profile."""

    def __init__(self, upstreams: Upstreams, replica: Replica, context: int) -> None:
        self._upstreams = upstreams
        self._replica = replica
        self.context = context
        self._batches = [*(1 << power for power in range((replica.slots - 1).bit_length())), replica.slots]
        """The batch sizes are the powers of two below the replica's slots, and then all of its slots."""
        self._step_s: dict[int, float] = {}
        self._prompts = PromptSeries(context)
        self._beside: tuple[int | None, bool] | None = None
        """The profile's `prefill_per_step` and `aborts_prefill`, once they have been observed."""
        self._profile: Profile | None = None
        """This lacks only the last prompt."""
        self._spent_s = 0.0
        self._last_prompt_s: float = _LAST_PROMPT_S

    @property
    def slots_needed(self) -> int:
        """The caller must hold this many slots for the next measurement."""
        unmeasured = (batch for batch in self._batches if batch not in self._step_s)
        needs_several = self._prompts.is_complete and not self._profile
        return next(unmeasured, min(self._replica.slots, _LONG_SEQUENCES) if needs_several else 1)

    async def measure_next(self) -> Profile | None:
        """Takes one measurement, and returns the profile if that was the last."""
        began_s = time.monotonic()
        if len(self._step_s) < len(self._batches):
            self._step_s[self.slots_needed] = await self._measure_batch(self.slots_needed)
        elif not self._prompts.is_complete:
            await self._measure_prompt()
        elif self._beside is None:
            self._beside = await self._measure_prompt_beside_stream() if self._replica.slots > 1 else (None, False)
        elif self._profile is None:
            kv_tokens, longest = await self._read_kv_tokens(), self._prompts.samples[-1]
            self._profile = Profile(
                {batch: round(1 / step_s, 2) for batch, step_s in self._step_s.items()},
                round(longest.tokens / longest.seconds, 2),
                await self._measure_long_steps(kv_tokens or self._replica.kv_tokens, self._beside[0]),
                tuple(self._prompts.samples),
                self._replica.prefill_per_step or self._beside[0],
                self._beside[1],
                kv_tokens,
                self._replica.context if self._replica.is_provider else None,
            )
        else:
            return await self._with_last_prompt(self._profile)
        self._spent_s += time.monotonic() - began_s
        return None

    async def _read_kv_tokens(self) -> int | None:
        """A cache that was shrunk to fit beside other models says nothing of the replicas that share this profile."""
        return None if self._replica.kv_tokens else (await self._upstreams.read_kv(self._replica)).tokens

    async def _measure_batch(self, batch: int) -> float:
        most = min(_MOST_TOKENS, self.context // 2)
        tokens = _tokens_for(self._step_s[max(self._step_s)]) if self._step_s else _FEWEST_TOKENS
        while True:
            streams = await self._decode([_ENDLESS_PROMPT] * batch, min(tokens, most))
            steps = shared_steps(streams)
            if steps and (_is_enough(steps) or tokens >= most):
                return steps.step_s
            slowest_s = max(stream.counts[-1][0] - stream.sent_s for stream in streams)
            if not steps and (tokens >= most or (slowest_s > PREFILL_BUDGET_S and tokens > 4 * _FEWEST_TOKENS)):
                # They never ran together, as on a provider with fewer slots than it is said to have.
                return max((stream.counts[-1][0] - stream.sent_s) / stream.counts[-1][1] for stream in streams)
            tokens = max(steps.head_start + _tokens_for(steps.step_s), tokens * 3 // 2) if steps else tokens * 4

    async def _measure_prompt(self) -> None:
        text = self._prompts.next_text()
        try:
            self._prompts.note(text, await self._time_prompt(text))
        except CanaryFailed as error:
            if not self._prompts.note_failure(is_refusal=isinstance(error.__cause__, Invalid)):
                raise

    async def _with_last_prompt(self, profile: Profile) -> Profile:
        """Adds the longest prompt for which there is time, since short prompts predict a long one badly."""
        model, longest = StepModel.fit(profile), profile.prompts[-1]

        def predicted_s(tokens: int) -> float:
            return model.prefill_s(tokens) + model.prefill_steps(tokens) * model.step_s(1)

        # A tenant who comes meanwhile must sit through all of a prompt that the replica cannot abort.
        most_s = min(_PROFILE_S - self._spent_s, math.inf if profile.aborts_prefill else PREFILL_BUDGET_S)
        most_tokens = min(self._prompts.most_tokens, (profile.kv_tokens or self.context) * 7 // 8)
        while (
            tokens := bisect_left(range(most_tokens), min(most_s, self._last_prompt_s), key=predicted_s)
        ) > 1.5 * longest.tokens:
            self._last_prompt_s = predicted_s(tokens) / 2  # If this one fails or gives way, the next is shorter.
            with suppress(CanaryFailed):
                sample = await self._time_prompt(self._prompts.text_of(tokens))
                is_whole = sample.tokens > tokens / 1.25  # Otherwise the replica cut it short, or did not count it.
                return replace(profile, prompts=(*profile.prompts, sample)) if is_whole else profile
        return profile

    async def _time_prompt(self, text: str) -> PromptSample:
        result = await send_canary(self._upstreams, self._replica, text, 1)
        seconds = max(round(result.counts[0][0] - result.sent_s, 5), 1e-5)
        return PromptSample(max(1, result.input_tokens - result.cached_tokens), seconds)

    async def _measure_prompt_beside_stream(self) -> tuple[int | None, bool]:
        """Watches a stream while one long prompt is read, and again while a second is sent and abandoned."""
        longest, stream = self._prompts.samples[-1], CanaryResult(time.monotonic())
        tokens = min(_MOST_TOKENS, self.context // 2, max(longest.tokens, 8 * _FEWEST_TOKENS))
        async with _running(self._stream(_ENDLESS_PROMPT, tokens, stream)) as (streaming,):

            async def next_token() -> None:
                since_s = time.monotonic()
                while not streaming.done() and not (stream.counts and stream.counts[-1][0] >= since_s):
                    await asyncio.wait([streaming], timeout=self._step_s[1])
                if streaming.done():
                    streaming.result()  # If the stream failed, so has the measurement.

            await next_token()
            prompt = await send_canary(self._upstreams, self._replica, self._prompts.another_longest(), 1)
            await next_token()
            if not (read := prefill_steps(stream, prompt, self._step_s[1])):
                return None, False
            steps, slowed_s = read
            whole_s = prompt.counts[0][0] - prompt.sent_s
            async with _running(send_canary(self._upstreams, self._replica, self._prompts.another_longest(), 1)):
                await asyncio.sleep(whole_s / 4)
            closed_s = time.monotonic()
            await asyncio.sleep(watched_s := min(whole_s * 3 / 4, 8 * slowed_s))
            await next_token()
        # The step that was running must finish, and an engine may have planned the next one already.
        after = steps_within(stream, closed_s, closed_s + watched_s)
        still_slowed_s = sum(spent_s for step_s, spent_s in after if step_s > math.sqrt(self._step_s[1] * slowed_s))
        was_watched = stream.counts[-1][0] >= closed_s + watched_s  # A stream that has ended is slowed by nothing.
        may_abort = was_watched and DIALECT_ADAPTERS[self._replica.dialect].may_abort_prefill
        aborts = may_abort and still_slowed_s < min(2.5 * slowed_s, watched_s / 2)
        if not aborts:
            await asyncio.sleep(whole_s * 3 / 4 - watched_s)  # The rest of the prompt would slow whatever came next.
        return math.ceil(prompt.input_tokens / steps), aborts

    async def _measure_long_steps(self, kv_tokens: int | None, prefill_per_step: int | None) -> tuple[StepSample, ...]:
        """Decodes from the longest prompts, which are quick to read again if the replica has cached them.

        The sequences share no prefix, since a GPU would read a shared one only once.
        """
        longest = self._prompts.samples[-1]
        fitting = min(_LONG_SEQUENCES, kv_tokens // (longest.tokens + _MOST_TOKENS)) if kv_tokens else _LONG_SEQUENCES
        count = max(1, min(self._replica.slots, fitting, max(2, int(PREFILL_BUDGET_S / longest.seconds))))
        texts = [*self._prompts.longest_texts, *(self._prompts.another_longest() for _ in range(count))][:count]
        for _ in range(3):
            # Unless they are cached, the first sequence decodes all the while that the others are being read.
            head_start = (len(texts) - 1) * math.ceil(longest.tokens / (prefill_per_step or longest.tokens))
            tokens = head_start + _tokens_for(self._step_s[1])
            most = min(_MOST_TOKENS, max(self.context - longest.tokens - 32, _FEWEST_TOKENS // 2))
            try:
                streams = await self._decode([f"{text}\n{_ENDLESS_PROMPT}" for text in texts], min(tokens, most))
            except CanaryFailed as error:
                if not isinstance(error.__cause__, Invalid):
                    raise
                texts = [text[: len(text) // 2] for text in texts]  # Its context has no room for the answers.
                continue
            if steps := shared_steps(streams):
                return (StepSample(len(streams), steps.context_tokens, round(steps.step_s, 6)),)
            if len(texts) == 1:
                break
            texts = texts[: len(texts) // 2]  # Its KV cache did not hold them all at once.
        return ()

    async def _decode(self, prompts: Sequence[str], tokens: int) -> list[CanaryResult]:
        async with _running(*(self._stream(prompt, tokens) for prompt in prompts)) as tasks:
            return await asyncio.gather(*tasks)

    async def _stream(self, prompt: str, tokens: int, result: CanaryResult | None = None) -> CanaryResult:
        endless = DIALECT_ADAPTERS[self._replica.dialect].endless_fields
        return await send_canary(self._upstreams, self._replica, prompt, tokens, result, **endless)


def _tokens_for(step_s: float) -> int:
    """Returns enough tokens to time steps of about this length."""
    return max(_FEWEST_TOKENS, math.ceil(1.3 * _LONG_ENOUGH_S / step_s) + 2)


def _is_enough(steps: SharedSteps) -> bool:
    return steps.duration_s >= max(_LONG_ENOUGH_S, steps.step_s * _FEWEST_TOKENS / 2)


@asynccontextmanager
async def _running(*requests: Coroutine[Any, Any, CanaryResult]) -> AsyncIterator[list[asyncio.Task[CanaryResult]]]:
    """Runs the requests during the block. Their connections are closed before it ends, and their slots with it."""
    tasks = [asyncio.create_task(request) for request in requests]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
