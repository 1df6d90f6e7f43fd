from tests.simulation.week import simulate


async def test_batches_keep_devices_busy_through_a_morning_and_give_way_to_its_chat_and_its_booking(paths):
    morning = await simulate(paths, 6, 4, has_batches=True)
    assert morning.busy > 0.9
    assert (morning.late_s, morning.ended["refused"]) == (0, 0)
    assert min(morning.ended[tier] for tier in ("seat", "spot", "batch")) > 0
