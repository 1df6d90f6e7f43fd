"""What the simulator makes of the command that Slotbook starts it with."""

from cluster.config.models import ModelConfig
from cluster.devices.placement_map import PlacementMap
from cluster.engines.adapter import EngineLaunch, adapter_for
from cluster.engines.simulator.options import new_batch, parse
from cluster.engines.simulator.shapes import SHAPES
from cluster.protocol.engines import DeviceStatus
from tests.support.builders import gpu
from tests.support.published import FACTS


def started(paths, metadata=None, **keys):
    device, adapter = gpu("simulated"), adapter_for("simulated")
    spec = PlacementMap([DeviceStatus(device)]).find_placement(ModelConfig(name="m", **keys), metadata, [device]).spec
    command = adapter.command(EngineLaunch(spec, adapter.find(paths, device), None, paths.run / "e.sock", paths))
    return spec, new_batch(parse(command[command.index("--uds") :]))


def test_by_default_every_slot_has_a_whole_context(paths):
    _, batch = started(paths, engine="simulated", slots=3, context=100)
    assert batch.pool.total == 3 * 7


def test_a_shape_sets_the_costs_and_the_kv_memory(paths):
    _, batch = started(paths, engine="simulated", slots=64, context=32_768, engine_args={"shape": "32b-h100"})
    assert (batch.costs, batch.settings.kv_tokens) == (SHAPES["32b-h100"].costs, 140_000)


def test_standing_in_for_a_real_engine_it_has_that_engine_s_kv_memory(paths):
    spec, batch = started(paths, FACTS["Llama-3.1-8B"], source="a/b", slots=64, context=8192, engine_args="--seed x")
    assert spec.footprint.kv_tokens - 32 < batch.settings.kv_tokens < spec.footprint.kv_tokens < 64 * 8192
