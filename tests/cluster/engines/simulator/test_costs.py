from statistics import fmean, stdev

import pytest

from cluster.engines.simulator.costs import LinearCosts, NoisyCosts, Step
from cluster.engines.simulator.options import new_batch, parse
from cluster.engines.simulator.shapes import SHAPES

ONE = Step(1, 100, [])


def batch_of(flags):
    return new_batch(parse(["--port=1", *flags.split()]))


def test_the_flags_in_milliseconds_add_up():
    costs = batch_of("--step-ms 7 --sequence-ms 2 --prefill-ms 0.1 --context-ms 0.01").costs
    assert costs.seconds(Step(3, 500, [(0, 200)])) == pytest.approx((7 + 4 * 2 + 200 * 0.1 + 700 * 0.01) / 1000)
    assert batch_of("").costs == LinearCosts(0.01, 0.0005, 0.00005, 0)


def test_the_32b_shape_has_the_costs_that_the_docs_give():
    costs = batch_of("--shape 32b-h100").costs
    assert costs.seconds(ONE) == pytest.approx(0.015, rel=0.05)
    assert costs.seconds(Step(0, 0, [(0, 8000)])) / 8000 == pytest.approx(0.00013, rel=0.05)
    assert (costs.seconds(Step(1, 30_100, [])) - costs.seconds(ONE)) / 30_000 == pytest.approx(85e-9, rel=0.05)


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_every_shape_can_keep_a_seat_with_long_prompts_and_is_no_straight_line(shape):
    assert 1 / shape.costs.seconds(Step(1, 32_768, [])) > 50 and shape.kv_tokens > 2 * 32_768
    early, late, double = (shape.costs.seconds(Step(0, 0, [chunk])) for chunk in ((0, 64), (30_000, 64), (0, 128)))
    assert late > 1.1 * early and double < 1.9 * early


def test_noise_follows_its_seed_and_keeps_the_mean():
    def times(seed):
        costs = NoisyCosts(LinearCosts(1, 0, 0), 0.1, seed)
        return [costs.seconds(ONE) for _ in range(10_000)]

    first = times(1)
    assert first == times(1) != times(2)
    assert (fmean(first), stdev(first)) == pytest.approx((1, 0.1), abs=0.03)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num-gpu-blocks-override 256", "less than --max-model-len"),
        ("--shape 8b-rtx3090 --max-model-len 100000", "less than --max-model-len"),
        ("--max-num-batched-tokens 3", "at least --max-num-seqs"),
        ("--max-num-batched-tokens 512 --no-enable-chunked-prefill", "without chunks"),
        ("--shape 32b-h100 --step-ms 1", "leave out --step-ms"),
    ],
)
def test_flags_that_cannot_work_are_refused_at_the_start(flags, message):
    with pytest.raises(SystemExit, match=message):
        batch_of(flags)
