"""An owner or a cache answers the driver's waiting call once it has something to report, and not for mere readings."""

import asyncio
from dataclasses import replace
from datetime import timedelta

import pytest

from cluster.common import report_watch
from cluster.common.units import GIB, MIB
from cluster.config.schema import CacheConfig
from cluster.models.actor import ModelCache
from cluster.protocol.booking import BareTerms
from cluster.protocol.devices import DeviceLost, DeviceTelemetry
from cluster.protocol.models import FetchProgress, cache_key
from cluster.runtime.local_device import LocalDevice
from cluster.runtime.owner import RuntimeOwner
from tests.support.builders import booking, gpu, model
from tests.support.waiting import eventually

IDLE = DeviceTelemetry(0, utilization_percent=0)


class Gpu:
    reading, reads = IDLE, 0

    async def read(self):
        self.reads += 1
        if not self.reading:
            raise DeviceLost("It fell off the bus.")
        return self.reading

    async def is_read(self, times):
        until = self.reads + times
        await eventually(lambda: self.reads >= until)


async def watched(paths, monkeypatch):
    monkeypatch.setattr(report_watch, "_LOOK_EVERY_S", 0.001)
    monkeypatch.setattr(LocalDevice, "read", (device := Gpu()).read)
    owner = RuntimeOwner(gpu("a"), paths, ModelCache([gpu("a")], paths, CacheConfig()))
    await owner.report()
    return device, owner, asyncio.create_task(owner.until_changed())


@pytest.mark.parametrize("reading", [replace(IDLE, used_bytes=GIB), replace(IDLE, processes={7: None}), None])
async def test_an_owner_tells_of_another_program_or_a_failed_reading_but_not_of_noise(paths, monkeypatch, reading):
    device, _, watch = await watched(paths, monkeypatch)
    device.reading = DeviceTelemetry(MIB, 50, 70, 300)
    await device.is_read(3)
    assert not watch.done()
    device.reading = reading
    await eventually(watch.done)
    assert watch.result() is None


async def test_a_burst_between_polls_shows_that_a_bare_booking_is_not_idle(paths, monkeypatch):
    monkeypatch.setattr("cluster.runtime.readings._MEAN_OF_S", 3600)
    device, owner, watch = await watched(paths, monkeypatch)
    await owner.allocate(booking(model(), gpu("a"), bare=BareTerms(1, timedelta(0), timedelta(0))))
    await eventually(watch.done)
    assert (await owner.report()).reading.utilization_percent == 0
    watch = asyncio.create_task(owner.until_changed())
    await device.is_read(3)
    device.reading = replace(IDLE, utilization_percent=1)
    await eventually(watch.done)
    device.reading = IDLE
    assert (await owner.report()).reading.utilization_percent == 1


async def test_a_new_drivers_call_ends_the_last_one(paths, monkeypatch):
    device, owner, watch = await watched(paths, monkeypatch)
    await device.is_read(1)
    newer = asyncio.create_task(owner.until_changed())
    await eventually(watch.done)
    assert not newer.done()
    newer.cancel()


async def test_a_cache_tells_of_a_pull_at_once_but_not_of_its_progress(paths, monkeypatch):
    monkeypatch.setattr(report_watch, "_LOOK_EVERY_S", 3600)
    monkeypatch.setattr(ModelCache, "_fetch", lambda *_: asyncio.sleep(3600))
    cache = ModelCache([gpu("a")], paths, CacheConfig())
    await cache.report()
    watch = asyncio.create_task(cache.until_changed())
    await asyncio.sleep(0)
    await cache.pull(model())
    await eventually(watch.done)
    assert (await cache.report())[cache_key(model())].fetching
    cache._models[cache_key(model())].update(progress=FetchProgress("downloading", "weights", 1, 2))
    watch = asyncio.create_task(cache.until_changed())
    await asyncio.sleep(0)
    assert not watch.done()
    watch.cancel()
