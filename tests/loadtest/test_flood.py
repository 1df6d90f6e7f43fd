import pytest

from cluster.engines.simulator.options import parse
from loadtest.flood.curves import SIMULATED


@pytest.mark.parametrize("curve", SIMULATED, ids=lambda curve: curve.name)
def test_a_trial_gains_nothing_from_the_prompts_of_the_one_before(curve):
    assert not parse(curve.simulated.flags(1)).enable_prefix_caching
