"""A bare booking's own processes, on a simulated GPU and on a real one if there is one. None is ever signalled."""

import getpass
import os
import subprocess
import sys
from contextlib import contextmanager
from datetime import timedelta

import pytest

from cluster.common.clock import utc_now
from cluster.common.errors import Conflict
from cluster.engines.adapter import gpu_environment
from cluster.protocol.booking import NO_MODEL, BareTerms, Booking
from tests.gpu.test_ownership import HOLDER, bench  # noqa: F401
from tests.support.waiting import eventually

MINUTE = timedelta(minutes=1)


class Tenant:
    """The tenant has a booking of the bench's device, and moves the owner's clock as the ledger would."""

    def __init__(self, bench):  # noqa: F811
        self.bench, self.now = bench, utc_now()
        times = {"made_at": self.now, "booked_start": self.now, "start": self.now, "end": self.now + MINUTE}
        whose = {"id": "bk_1", "tenant": "acme", "made_by": "key", "model": NO_MODEL, "devices": (bench.device.id,)}
        self.booking = Booking(**times, **whose, bare=BareTerms(1, MINUTE, MINUTE), hour_nanos=0, duration=MINUTE)

    async def report(self, minutes_later=0):
        self.now += minutes_later * MINUTE
        return await self.bench.owner.report(self.now)

    async def allocation_is(self, state):
        async def found():
            return ((allocation := (await self.report()).allocation) and allocation.state) == state

        await eventually(found)

    @contextmanager
    def process(self):
        environment = os.environ | self.bench.environment | gpu_environment([self.bench.device])
        with subprocess.Popen([sys.executable, HOLDER, "hold"], env=environment, stdout=subprocess.PIPE) as process:
            try:
                process.stdout.readline()
                yield process
            finally:
                process.kill()


@pytest.fixture
def tenant(bench):  # noqa: F811
    return Tenant(bench)


async def test_a_tenants_process_raises_no_alarm_and_the_device_serves_again_once_it_ends(tenant):
    async with tenant.bench.owned():
        engine = await tenant.bench.start()
        await tenant.bench.owner.allocate(tenant.booking)
        assert (await tenant.report()).allocation is None
        await tenant.bench.owner.stop(engine.spec.id)
        await tenant.bench.owner.allocate(tenant.booking)
        await tenant.allocation_is("ready")
        foreign_bytes = (await tenant.report()).foreign_bytes
        with tenant.process():
            status = await tenant.report(minutes_later=5)
            assert (status.state, status.warnings, status.foreign_bytes) == ("ready", (), foreign_bytes)
            await tenant.bench.owner.deallocate("bk_1")
            await tenant.allocation_is("ending")
            with pytest.raises(Conflict, match="bk_1"):
                await tenant.bench.start()
        await tenant.allocation_is(None)
        await tenant.bench.start()


async def test_a_process_that_overstays_is_named_and_left_alone(tenant):
    async with tenant.bench.owned():
        await tenant.bench.owner.allocate(tenant.booking)
        await tenant.allocation_is("ready")
        with tenant.process() as process:
            tenant.bench.restart_owner()
            await tenant.bench.owner.deallocate("bk_1")
            assert (await tenant.report(minutes_later=1)).state == "ready"
            status = await tenant.report(minutes_later=5)
            assert status.state == "restart_required" and "booking bk_1 of acme" in status.cause
            if tenant.bench.device.kind == "simulated":
                assert f"process {process.pid} (" in status.cause and f"of user {getpass.getuser()}" in status.cause
            with pytest.raises(Conflict, match="still in use"):
                await tenant.bench.owner.clear_quarantine()
            await tenant.bench.owner.close()
            assert process.poll() is None

        async def is_empty():
            return not (await tenant.report()).reading.processes

        await eventually(is_empty)
        await tenant.bench.owner.clear_quarantine()
        assert ((status := await tenant.report()).state, status.allocation) == ("ready", None)


async def test_a_stranger_keeps_the_booking_out_and_is_not_blamed_on_its_tenant(tenant):
    async with tenant.bench.owned():
        with tenant.process():
            await tenant.bench.owner.allocate(tenant.booking)
            status = await tenant.report(minutes_later=5)
            assert status.allocation.state == "occupied" and "cannot start here" in status.warnings[0]
            await tenant.bench.owner.deallocate("bk_1")
            assert ((status := await tenant.report(minutes_later=5)).state, status.allocation) == ("ready", None)
