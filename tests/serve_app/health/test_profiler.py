"""The profiler measures simulated engines on virtual time, and the fitted model must predict what it did not time."""

import asyncio
import random
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from unittest import mock

import orjson
import pytest

from cluster.common.chunks import DONE, sse_event
from cluster.engines.dialects.kv_metrics import KvReading
from cluster.engines.simulator.batch import RunningBatch, Sequence, Settings
from cluster.engines.simulator.blocks import hash_parts
from cluster.engines.simulator.costs import Costs, LinearCosts, NoisyCosts, Step
from cluster.engines.simulator.shapes import SHAPES
from cluster.perf.step_model import PREFILL_MARGIN, StepModel
from cluster.protocol.snapshot import Replica
from serve_app.health.canary import CanaryFailed
from serve_app.health.profiler import Profiler
from tests.simulation.fake_peers import Answer
from tests.simulation.loop import Loop, now_s

CAPPED = Settings(64, 576, kv_tokens=140_000)
UNLIMITED = Settings(1).max_num_batched_tokens
LARGE = SHAPES["32b-h100"].costs
CPU = LinearCosts(0.008, 0.014, 0.012, 2e-6)


@dataclass
class Provider:
    """Stands in for Upstreams, with a simulated engine behind it that speaks only OpenAI's API."""

    costs: Costs = LARGE
    settings: Settings = CAPPED
    context: int = 32768
    tokens_per_word: float = 1
    too_long: int | None = 400
    """This status refuses a request that is longer than the context. With None, its prompt is cut short."""
    aborts: bool = True
    latency_s: float = 0.02

    def __post_init__(self):
        self.batch, self._stepping, self.refusals = RunningBatch(self.settings, self.costs), None, {}

    async def read_kv(self, replica):
        return KvReading()

    @asynccontextmanager
    async def post(self, replica, path, body, request=None):
        asked, events = orjson.loads(body), asyncio.Queue()
        words, length = asked["messages"][0]["content"].split(), asked["max_tokens"]
        tokens = 30 + int(len(words) * self.tokens_per_word)
        await asyncio.sleep(self.latency_s)
        if tokens + length > self.context and self.too_long:
            yield Answer(self.too_long, mock.AsyncMock(return_value=b""), None)
            return
        tokens = min(tokens, self.context - length)

        def on_token():
            is_last = sequence.generated == length
            events.put_nowait(sse_event({"choices": [{"delta": {"content": "a"}, "finish_reason": is_last or None}]}))
            if is_last:
                usage = {"prompt_tokens": tokens, "completion_tokens": length}
                events.put_nowait(sse_event({"choices": [], "usage": usage}) + DONE)

        hashes = hash_parts([(" ".join(words[:20]), tokens)], "")
        self.batch.add(sequence := Sequence(tokens, length, on_token, block_hashes=hashes))
        if not self._stepping or self._stepping.done():
            self._stepping = asyncio.create_task(self._step())
        try:
            yield Answer(200, events.get, None)
        finally:
            if self.aborts:
                self.batch.abort(sequence)

    async def _step(self):
        while self.batch.running or self.batch.waiting:
            await asyncio.sleep(self.batch.schedule())
            self.batch.finish_step()


def on_virtual_time(work):
    loop = Loop()
    with mock.patch("time.monotonic", loop.time), mock.patch("random.choices", random.Random(0).choices):
        try:
            return loop.run_until_complete(work)
        finally:
            loop.shut_down()


def measure(provider, *, context=None, slots=None, dialect="openai"):
    """Returns the profile, and how long it took. The provider is said to have this context and these slots."""

    async def work():
        replica = Replica("m", slots or provider.settings.max_num_seqs, dialect, "m", is_provider=True)
        profiler, profile, failures = Profiler(provider, replica, context or provider.context), None, 0
        while not profile:
            try:
                profile = await profiler.measure_next()
            except CanaryFailed:
                assert (failures := failures + 1) < 5
        return profile, now_s()

    return on_virtual_time(work())


def prompt_s(costs, tokens, chunk):
    """Returns the true time to the first token of a prompt that has the engine to itself."""
    return sum(costs.seconds(Step(0, 0, [(at, min(chunk, tokens - at))])) for at in range(0, tokens, chunk))


def assert_predicts(model, costs, chunk, *, step_error):
    for sequences, context in [(3, 3000), (4, 36_000), (2, 61_000), (12, 75_000), (40, 50_000)]:
        true_s = costs.seconds(Step(sequences, context, []))
        assert model.step_s(sequences, context) == pytest.approx(true_s, rel=step_error)
    for tokens in (3000, 11_000, 24_000):
        promised_s = model.first_token_s(tokens, model.step_s(1))
        assert 1 <= promised_s / prompt_s(costs, tokens, chunk) <= 1.2 * PREFILL_MARGIN


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("context", "is_capped"), [(32768, True), (131_072, True), (131_072, False)])
def test_the_model_predicts_points_that_were_not_measured(shape, context, is_capped):
    shape = SHAPES[shape]
    chunk = 576 if is_capped else shape.max_num_batched_tokens
    settings = Settings(64, chunk, kv_tokens=max(shape.kv_tokens, context))
    profile, took_s = measure(Provider(NoisyCosts(shape.costs, 0.03), settings, context))
    assert_predicts(StepModel.fit(profile), shape.costs, chunk, step_error=0.1)
    assert profile.prefill_per_step == pytest.approx(chunk, rel=0.2)
    last = profile.prompts[-1]
    assert last.tokens > context / 2 or last.seconds > 30
    promised_s = StepModel.fit(profile).first_token_s(context, 1 / profile.decode_tokens_per_s[1])
    assert 1 <= promised_s / prompt_s(shape.costs, context, chunk) <= 1.2 * PREFILL_MARGIN
    assert took_s < 150


@pytest.mark.parametrize(
    "provider",
    [
        {"tokens_per_word": 5},
        {"tokens_per_word": 0.6},
        {"settings": Settings(64, 576, enable_prefix_caching=False)},
        {"settings": Settings(64, 576, kv_tokens=40_000)},
        {"settings": Settings(64)},
        {"aborts": False},
        {"latency_s": 0.15},
    ],
    ids=str,
)
def test_it_assumes_nothing_of_a_provider(provider):
    profile, took_s = measure(provider := Provider(**provider))
    chunk = provider.settings.max_num_batched_tokens
    assert_predicts(StepModel.fit(profile), LARGE, chunk, step_error=0.03)
    assert profile.prefill_per_step == (None if chunk == UNLIMITED else pytest.approx(chunk, rel=0.1))
    assert profile.aborts_prefill == (provider.aborts and chunk != UNLIMITED)
    assert took_s < 90


@pytest.mark.parametrize("chunk", [32, 78, 79, 80, 2048])
def test_a_replica_that_reads_on_is_never_taken_to_abort_even_if_the_watching_stream_ends(chunk):
    """With 79 tokens a step, the stream ends just after the prompt's connection is closed."""
    costs = LinearCosts(0.001, 0.0001, 0.0001)
    profile, _ = measure(Provider(costs, Settings(4, chunk), aborts=False, latency_s=0.002))
    assert not profile.aborts_prefill


def test_llama_cpp_is_not_trusted_to_abort_a_prompt_since_it_does_so_only_while_its_steps_are_slow():
    assert not measure(Provider(), dialect="llamacpp")[0].aborts_prefill


@pytest.mark.parametrize("too_long", [400, 500, None])
@pytest.mark.parametrize("context", [2048, 7100, 16384])
def test_a_context_that_is_shorter_than_configured_ends_the_prompts_there(too_long, context):
    profile, _ = measure(Provider(context=context, too_long=too_long), context=32768)
    assert context / 2.5 < profile.prompts[-1].tokens <= context
    [(sequences, tokens, seconds)] = profile.long_steps
    assert seconds == pytest.approx(LARGE.seconds(Step(sequences, tokens, [])), rel=0.02)


def test_a_provider_with_fewer_slots_than_configured_is_not_taken_to_read_prompts_beside_streams():
    profile, _ = measure(Provider(settings=Settings(1, 576)), slots=4)
    assert profile.decode_tokens_per_s[4] < profile.decode_tokens_per_s[1] / 3.5
    assert (profile.prefill_per_step, [step.sequences for step in profile.long_steps]) == (None, [1])


@pytest.mark.parametrize(
    ("costs", "settings", "context", "within_s"),
    [
        (LinearCosts(0.01, 0.0005, 0.00005), Settings(4, 516), 4096, 6),
        (LinearCosts(0.01, 0.0005, 0.00005), Settings(1, 513), 16, 2),
        (CPU, Settings(4, 68), 4096, 75),
        (CPU, Settings(64, 128), 32768, 160),
        (replace(CPU, step_s=0.15, sequence_s=0.05, prefill_token_s=0.05), Settings(4, 68), 4096, 160),
    ],
)
def test_a_profile_is_brief_on_slow_engines_and_on_fast_ones(costs, settings, context, within_s):
    profile, took_s = measure(Provider(costs, settings, context + 30, latency_s=0.002), context=context)
    slots = settings.max_num_seqs
    assert 1 / profile.decode_tokens_per_s[slots] == pytest.approx(costs.seconds(Step(slots, 40 * slots, [])), rel=0.05)
    assert profile.prompts
    assert profile.long_steps
    assert took_s < within_s
