"""Measures how well the step model predicts real GPUs, on timings that were left out of its fitting.

Run it with `python -m loadtest.fit PATH`, where PATH is `data/perf_model.csv` of `Mutinifni/splitwise-sim`.
"""

import argparse
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from cluster.perf.step_model import StepModel
from cluster.protocol.verification import Profile, PromptSample, StepSample
from loadtest.scoring import percentile
from loadtest.tables import print_table, read_csv

_PROMPT, _ANSWER = 512, 128
"""The file varies one of batch, prompt and answer at a time, starting from these lengths and a batch of one."""
_PROFILED_BATCHES = (1, 4, 16)
"""The largest batch is profiled too."""
_PROFILED_PROMPTS = (128, 2048, 8192)
_SHORTER_PROMPTS = (128, 512, 2048)
"""A profile with these stands for one that has no time for the longest prompts that the model takes."""
_PERCENTS = (0, 5, 50, 90, 95, 100)


class Point(NamedTuple):
    batch: int
    prompt: int = _PROMPT
    answer: int = _ANSWER

    @property
    def extra_context(self) -> int:
        """The batches were not timed with empty contexts, so only the mean context beyond theirs is counted."""
        return self.batch * max(0, self.prompt - _PROMPT + (self.answer - _ANSWER) // 2)


class Timing(NamedTuple):
    prompt_s: float
    token_s: float


def read_timings(path: Path) -> dict[str, dict[Point, Timing]]:
    """Returns each set-up's median timings. The `-pcap` rows are left out, since they are derived from others."""
    runs: dict[str, dict[Point, list[Timing]]] = defaultdict(lambda: defaultdict(list))
    names: dict[str, Any] = {"model": str, "hardware": str, "tensor_parallel": int}
    numbers = {"batch_size": int, "prompt_size": int, "token_size": int, "prompt_time": float, "token_time": float}
    for model, gpu, gpus, *sizes, prompt_ms, token_ms in read_csv(path, names | numbers):
        if not gpu.endswith("-pcap"):
            runs[f"{model}, {gpus} {gpu}"][Point(*sizes)].append(Timing(prompt_ms / 1000, token_ms / 1000))
    return {name: _whole_runs(points) for name, points in runs.items()}


def _whole_runs(runs: Mapping[Point, list[Timing]]) -> dict[Point, Timing]:
    """Leaves out a batch whose prompts took less time than half as many did, which cannot have run whole."""
    medians = {point: Timing(*map(statistics.median, zip(*some, strict=True))) for point, some in runs.items()}
    halves = {point: medians.get(point._replace(batch=point.batch // 2), Timing(0, 0)) for point in medians}
    return {point: timing for point, timing in medians.items() if timing.prompt_s > halves[point].prompt_s}


def errors(timings: Mapping[Point, Timing]) -> Iterator[tuple[str, float]]:
    """Yields the kind of each point that was left out, and the share by which it took longer than predicted."""
    batches, longest = (*_PROFILED_BATCHES, max(timings).batch), Point(1, _PROFILED_PROMPTS[-1])

    def fitted(prompts: tuple[int, ...]) -> StepModel:
        samples = tuple(PromptSample(tokens, timings[Point(1, tokens)].prompt_s) for tokens in prompts)
        speeds = {batch: 1 / timings[Point(batch)].token_s for batch in batches}
        long_steps = (StepSample(1, longest.extra_context, timings[longest].token_s),)
        return StepModel.fit(Profile(speeds, samples[-1].tokens / samples[-1].seconds, long_steps, samples))

    def prefill_error(model: StepModel, point: Point) -> float:
        return timings[point].prompt_s / (model.step_s(point.batch) + point.batch * model.prefill_s(point.prompt)) - 1

    model = fitted(_PROFILED_PROMPTS)
    for point, timing in timings.items():
        if point != longest and point not in map(Point, batches):
            kind = "A step, at another batch size" if point.batch > 1 else "A step, at another context"
            yield kind, timing.token_s / model.step_s(point.batch, point.extra_context) - 1
        if point.batch > 1:
            yield "Several prompts at once", prefill_error(model, point)
        elif point.answer == _ANSWER:
            if point.prompt not in _PROFILED_PROMPTS:
                yield "A prompt between those profiled", prefill_error(model, point)
            if point.prompt > _SHORTER_PROMPTS[-1]:
                yield "A prompt 2 or 4 times the longest profiled", prefill_error(fitted(_SHORTER_PROMPTS), point)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m loadtest.fit", description=__doc__)
    parser.add_argument("timings", type=Path)
    by_kind, set_ups = defaultdict(list), read_timings(parser.parse_args().timings)
    for name, timings in set_ups.items():
        try:
            for kind, error in errors(timings):
                by_kind[kind].append((error, name))
        except KeyError as lacking:
            raise SystemExit(f"The timings of {name} lack {lacking}.") from None
    print(f"How much longer than predicted each took, on {len(set_ups)} set-ups:")
    rows = [
        [kind, str(len(found)), *(f"{percentile((e for e, _ in found), p):+.0%}" for p in _PERCENTS), max(found)[1]]
        for kind, found in sorted(by_kind.items())
    ]
    print_table(["left out", "points", "least", "p5", "median", "p90", "p95", "most", "most on"], rows)


if __name__ == "__main__":
    main()
