"""The real supervisor of workspaces, with no process below it, and what must hold of them once all is well."""

from cluster.control.bookings.records import LIVE_BOOKINGS
from cluster.protocol.workspaces import WorkspaceChoice
from cluster.runtime.workspace import WorkspaceContext, WorkspaceSupervisor
from tests.simulation.loop import pause

DEFINITION = {"name": "job", "isolation": "command", "command": ["job"]}
CHOICE = WorkspaceChoice("job")
_STOP_S = 2


class Supervisor(WorkspaceSupervisor):
    def __init__(self, device, paths, ledger, clock):
        (paths.run / "workspaces" / f"{device.id}.json").unlink(missing_ok=True)  # A node starts with nothing running.
        super().__init__(device, paths, WorkspaceContext(ledger), clock)

    def _launch(self, record, spec):
        self._enter(record, "running")

    async def _watch(self, record):
        pass

    async def _end(self, record, grace_s):
        await pause(min(_STOP_S, grace_s))


def unresolved(deployment):
    """Each active bare booking has one workspace on all its devices, with one head, and no other workspace is left."""
    bookings = (b for b in deployment.audit.state[LIVE_BOOKINGS].values() if b.bare and b.is_active)
    wanted = sorted((booking.id, device) for booking in bookings for device in booking.devices)
    owners = (owner for node in deployment.nodes.values() for owner in node.owners.values())
    running = [status for owner in owners if (status := owner.workspace.status)]
    if wanted != (found := sorted((status.booking, device) for status in running for device in status.device_ids)):
        yield f"workspaces run for {found}, and should for {wanted}"
    if len({status.head for status in running}) != len({status.booking for status in running}):
        yield "a workspace's nodes have different heads"
