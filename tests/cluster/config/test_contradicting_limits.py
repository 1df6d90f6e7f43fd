"""Limits that no booking could meet are refused when they are set, but a log that holds them still opens."""

from datetime import timedelta

import pytest

from cluster.common.errors import Invalid, SlotbookError
from cluster.config.file import load_config
from cluster.config.schema import CapacityConfig
from cluster.control.capacity import CAPACITIES, CapacitySet
from tests.support.world import AS_OPERATOR

HOUR = timedelta(hours=1)
REFUSAL = "the shortest booking, 2h, would be longer than the longest, 1h"


@pytest.mark.parametrize(
    ("written", "change"), [("longest_booking", "shortest_booking"), ("shortest_booking", "longest_booking")]
)
async def test_a_change_that_contradicts_another_limit_is_refused(world, written, change):
    limits = {"longest_booking": HOUR, "shortest_booking": 2 * HOUR}
    w = await world(capacity={written: limits[written]})
    with pytest.raises(Invalid, match=REFUSAL):
        await w.services.capacity.change(AS_OPERATOR, {change: limits[change]})
    assert (await w.services.capacity.change(AS_OPERATOR, {change: limits[written]})).version == 2


def test_a_file_with_such_limits_is_refused(tmp_path):
    (file := tmp_path / "slotbook.yaml").write_text("capacity: {longest_booking: 1h, shortest_booking: 2h}")
    with pytest.raises(SlotbookError, match=REFUSAL):
        load_config(file)


async def test_a_log_that_holds_such_limits_opens_and_they_can_be_mended(world):
    w = await world()
    limits = CapacityConfig(longest_booking=HOUR, shortest_booking=2 * HOUR).model_dump(mode="json")
    stored = CapacitySet(version=2, limits=limits, in_file=w.state[CAPACITIES][1].value.in_file)
    await w.ledger.plane.commit("operator", lambda state, now: [stored])
    assert (await (await w.open()).services.capacity.get()).shortest_booking == 2 * HOUR
    await w.services.capacity.change(AS_OPERATOR, {"shortest_booking": None})
    assert (await w.book(at=60)).state == "scheduled"
