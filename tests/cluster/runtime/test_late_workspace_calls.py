"""The driver's calls reach a device's owner late, twice, or before the driver has seen what the last one did."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import replace
from datetime import timedelta

import pytest

from cluster.common.clock import utc_now
from cluster.common.errors import Unavailable
from cluster.config.workspaces import WorkspaceConfig
from cluster.protocol.booking import BareTerms
from cluster.protocol.workspaces import WorkspaceHead, WorkspaceSpec
from cluster.runtime.owner import RuntimeOwner
from cluster.runtime.workspace import WorkspaceContext
from tests.support.builders import booking, gpu, model
from tests.support.waiting import eventually

DEVICE, GRACE = gpu("a"), timedelta(seconds=1)
BOOKING = booking(model(), DEVICE, bare=BareTerms(1, GRACE, GRACE))
HEAD, EARLIER_HEAD = WorkspaceHead("127.0.0.1", 1, "secret"), WorkspaceHead("127.0.0.1", 2, "secret")


class Calendar:
    def __init__(self):
        self.end, self.is_away, self.asked = utc_now() + timedelta(hours=1), False, 0

    async def workspace_end(self, booking_id, revision):
        self.asked += 1
        if self.is_away:
            raise Unavailable("restarting", "It does not answer.")
        return self.end

    async def until_asked_twice(self):
        """The owner has then acted on all that it knew at this call."""
        asked = self.asked
        await eventually(lambda: self.asked >= asked + 2)


@pytest.fixture
def calendar():
    return Calendar()


@pytest.fixture
def spec(calendar):
    config = WorkspaceConfig(name="job", isolation="command", command=["/bin/sleep", "600"])
    return WorkspaceSpec(BOOKING.id, "second", "acme", config, {}, (DEVICE,), calendar.end, GRACE, 1, 2, HEAD)


@pytest.fixture
def owner(paths, calendar):
    return RuntimeOwner(DEVICE, paths, None, workspaces=WorkspaceContext(calendar))


@asynccontextmanager
async def allocated(owner):
    await owner.allocate(BOOKING)
    try:
        yield
    finally:
        await owner.close()


async def until_state(owner, state):
    while ((workspace := (await owner.report()).workspace) and workspace.state) != state:
        await asyncio.sleep(0.01)


@pytest.mark.parametrize("device_is", ["ending", "given back", "another booking's"])
async def test_a_start_that_comes_after_the_booking_has_left_starts_nothing(owner, spec, device_is):
    async with allocated(owner):
        await owner.deallocate(BOOKING.id)
        if device_is != "ending":
            assert (await owner.report()).allocation is None
        if device_is == "another booking's":
            await owner.allocate(replace(BOOKING, id="next"))
        await owner.start_workspace(spec)
        assert (await owner.report()).workspace is None


@pytest.mark.parametrize("earlier", [{"booking": "earlier", "revision": "earlier"}, {"revision": "first"}], ids=str)
async def test_a_late_start_of_an_earlier_workspace_does_not_stop_the_present_one(owner, spec, calendar, earlier):
    async with allocated(owner):
        await owner.start_workspace(spec)
        await owner.start_workspace(replace(spec, head=EARLIER_HEAD, **earlier))
        await calendar.until_asked_twice()
        assert (await owner.report()).workspace.state == "running"


async def test_a_device_is_kept_for_a_workspace_that_the_driver_has_not_seen(owner, spec, calendar):
    async with allocated(owner):
        await owner.start_workspace(spec)
        await owner.deallocate(BOOKING.id, has_workspace=False)
        assert (await owner.report()).allocation.state == "ending"
        calendar.end = None
        await until_state(owner, None)
        await owner.deallocate(BOOKING.id, has_workspace=False)
        assert (await owner.report()).allocation is None


async def test_a_command_runs_only_once_the_ledger_has_said_that_its_booking_goes_on(owner, spec, calendar, paths):
    async with allocated(owner):
        calendar.is_away = True
        await owner.start_workspace(spec)
        await calendar.until_asked_twice()
        assert (await owner.report()).workspace.state == "starting" and not list(paths.workspaces.glob("*.log"))
        calendar.is_away = False
        await until_state(owner, "running")
