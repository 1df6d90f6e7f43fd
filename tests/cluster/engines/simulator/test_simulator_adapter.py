"""What the simulator makes of the command that Slotbook starts it with."""

import pytest

from cluster.config.models import ModelConfig
from cluster.devices.placement_map import PlacementMap
from cluster.engines.adapter import EngineLaunch, adapter_for
from cluster.engines.simulator.costs import LinearCosts
from cluster.engines.simulator.options import new_batch, parse
from cluster.engines.simulator.shapes import SHAPES
from cluster.protocol.engines import DeviceStatus
from tests.support.builders import gpu
from tests.support.published import FACTS


def launched(paths, metadata=None, **keys):
    device, adapter = gpu("simulated"), adapter_for("simulated")
    spec = PlacementMap([DeviceStatus(device)]).find_placement(ModelConfig(name="m", **keys), metadata, [device]).spec
    command = adapter.command(EngineLaunch(spec, adapter.find(paths, device), None, paths.run / "e.sock", paths))
    return spec, parse(command[command.index("--uds") :])


def started(paths, metadata=None, **keys):
    spec, options = launched(paths, metadata, **keys)
    return spec, new_batch(options)


def test_by_default_every_slot_has_a_whole_context(paths):
    _, batch = started(paths, engine="simulated", slots=3, context=100)
    assert batch.pool.total == 3 * 7


def test_a_shape_sets_the_costs_and_the_kv_memory(paths):
    _, batch = started(paths, engine="simulated", slots=64, context=32_768, engine_args={"shape": "32b-h100"})
    assert (batch.costs, batch.settings.kv_tokens) == (SHAPES["32b-h100"].costs, 140_000)


def test_standing_in_for_a_real_engine_it_has_that_engine_s_kv_memory(paths):
    spec, batch = started(paths, FACTS["Llama-3.1-8B"], source="a/b", slots=64, context=8192, engine_args="--seed x")
    assert spec.footprint.kv_tokens - 32 < batch.settings.kv_tokens < spec.footprint.kv_tokens < 64 * 8192


@pytest.mark.parametrize("slots", [1, 64, 128])
def test_standing_in_it_starts_with_the_longest_context_that_fits(paths, slots):
    facts = FACTS["Llama-3.1-8B"]
    pool = started(paths, facts, source="a/b", slots=64, context=8192)[0].footprint.kv_tokens
    spec, batch = started(paths, facts, source="a/b", slots=slots, context=pool - 256)
    assert batch.settings.kv_tokens >= spec.context == pool - 256


@pytest.mark.parametrize(
    "engine_args",
    [
        "--step-ms 8 --sequence-ms 4 --prefill-ms 2 --context-ms=1 --load-s 3 --memory-gib 0.5 --leak",
        {
            "step_ms": 8,
            "sequence_ms": 4,
            "prefill_ms": 2,
            "context_ms": 1,
            "load_s": 3,
            "memory_gib": 0.5,
            "leak": True,
        },
    ],
)
def test_costs_and_size_can_be_set_without_a_shape(paths, engine_args):
    spec, options = launched(paths, engine="simulated", slots=64, context=8192, engine_args=engine_args)
    assert (options.load_s, options.memory_gib, options.leak, spec.footprint.total_bytes) == (3, 0.5, True, 2**29)
    batch = new_batch(options)
    assert (batch.costs, batch.settings.kv_tokens) == (LinearCosts(0.008, 0.004, 0.002, 0.001), 64 * 8192)
