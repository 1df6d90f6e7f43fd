"""Measures a simulated engine from outside, as the gateway's profiler does over HTTP."""

import math

from cluster.engines.simulator.batch import RunningBatch, Settings
from cluster.engines.simulator.costs import Costs
from cluster.protocol.verification import Profile, PromptSample, StepSample
from loadtest.fake_clock.clock import Clock
from loadtest.fake_clock.engine import Engine, Run
from loadtest.scoring import StreamResult
from loadtest.workload import Turn

_SHORT_PROMPT, _ANSWER, _LONG_SEQUENCES = 16, 64, 8


def measure_profile(settings: Settings, costs: Costs, context: int) -> Profile:
    engine, slots = Engine(Clock(), RunningBatch(settings, costs)), settings.max_num_seqs

    def send(prompt_tokens: int, answer_tokens: int) -> Run:
        turn = Turn(prompt_tokens, answer_tokens, ())
        engine.send(run := Run("", turn, StreamResult(engine.clock.now_s), lambda: None))
        return run

    def steps(sequences: int, prompt_tokens: int) -> StepSample:
        """Times the steps in which all are decoding, which begin with the last one's first token."""
        runs = [send(prompt_tokens, context - prompt_tokens) for _ in range(sequences)]
        engine.clock.run_until(lambda: runs[-1].result.tokens >= _ANSWER)
        held = engine.batch.used_kv_tokens - sequences * _ANSWER // 2
        for run in runs:
            engine.batch.abort(run.sequence)
        engine.clock.run_until()
        return StepSample(sequences, held, 1 / runs[-1].result.tokens_per_s)

    def first_token_s(prompt_tokens: int) -> float:
        run = send(prompt_tokens, 1)
        engine.clock.run_until()
        return run.result.wait_s

    batches = (*(1 << power for power in range((slots - 1).bit_length())), slots)
    speeds = {batch: 1 / steps(batch, _SHORT_PROMPT).seconds for batch in batches}
    longest = context * 7 // 8
    prompts = tuple(PromptSample(tokens, first_token_s(tokens)) for tokens in (longest // 64, longest // 8, longest))
    long_steps = (steps(min(_LONG_SEQUENCES, slots, settings.kv_tokens // context or 1), longest),)

    stream = send(_SHORT_PROMPT, context - _SHORT_PROMPT)
    engine.clock.run_until(lambda: stream.result.tokens)
    before, prompt = stream.result.tokens, send(longest, 1)
    engine.clock.run_until(lambda: prompt.result.tokens)
    chunks = stream.result.tokens - before - 1  # One step was under way already.
    per_step = math.ceil(longest / chunks) if chunks > 1 else None
    return Profile(speeds, longest / prompts[-1].seconds, long_steps, prompts, per_step, per_step is not None)
