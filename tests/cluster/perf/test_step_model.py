import random

import pytest

from cluster.engines.simulator.batch import Settings
from cluster.perf.step_model import StepModel
from cluster.protocol.verification import Profile, PromptSample
from loadtest.fake_clock.profile import measure_profile
from tests.support.traffic import costs


@pytest.mark.parametrize("settings", [{}, {"max_num_batched_tokens": 512}], ids=["whole prompts", "capped"])
def test_the_costs_of_an_engine_are_recovered_from_its_profile(settings):
    model = StepModel.fit(measure_profile(Settings(64, **settings), costs(15, 0.1, 0.13, 0.000085), 32_768))
    assert model.step_s(20, 100_000) == pytest.approx(0.015 + 20 * 0.0001 + 100_000 * 85e-9, rel=0.03)
    assert model.prefill_s(20_000) == pytest.approx(20_000 * 0.00013, rel=0.03)


def test_a_token_costs_more_the_further_into_its_prompt_it_is_and_a_cached_one_nothing():
    prompts = tuple(PromptSample(n, 0.01 + n * 1e-4 + n * n * 1e-8) for n in (500, 4000, 16_000))
    model = StepModel.fit(Profile({1: 100}, 5000, prompts=prompts))
    assert model.prefill_s(10_000) == pytest.approx(2)
    assert model.prefill_s(10_000, cached=9000) == pytest.approx(2 - 0.9 - 0.81)


def test_a_profile_without_long_contexts_or_prompts_still_gives_a_model():
    model = StepModel.fit(Profile({1: 100, 4: 50}, 1000))
    assert (model.step_s(4, 10**6), model.step_s(2), model.prefill_s(500)) == pytest.approx((0.02, 0.04 / 3, 0.5))


@pytest.mark.parametrize(("aborts", "seconds"), [(True, 0.5), (False, 8)])
def test_a_preempted_prompt_costs_one_more_step_only_where_the_engine_stops_reading_it(aborts, seconds):
    model = StepModel.fit(Profile({1: 100}, 1000, prefill_per_step=500, aborts_prefill=aborts))
    assert model.abort_s(8000) == pytest.approx(seconds)


@pytest.mark.parametrize("seed", range(50))
def test_however_noisy_the_profile_more_work_is_never_predicted_to_take_less_time(seed):
    rng = random.Random(seed)
    prompts = tuple(PromptSample(n, rng.uniform(0.001, 5)) for n in rng.sample(range(1, 30_000), rng.randint(1, 4)))
    model = StepModel.fit(Profile({n: rng.uniform(5, 100) for n in (1, 2, 4, 8)}, 1000, prompts=prompts))
    steps, prefills = [model.step_s(n) for n in range(1, 10)], [model.prefill_s(n) for n in (1, 10, 1000, 10**5)]
    assert (steps, prefills, prefills[0] > 0) == (sorted(steps), sorted(prefills), True)
