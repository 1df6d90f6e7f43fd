"""A read-only ledger follows a log and never writes. It needs no Ray, and may run beside the ledger that does write."""

import asyncio

from cluster.common.clock import utc_now
from cluster.common.errors import Forbidden, SlotbookError, explain
from cluster.common.paths import Paths
from cluster.config.schema import Config
from cluster.control.plane.actor import Ledger
from cluster.control.plane.control_plane import ControlPlane
from cluster.control.registry import SCHEMA
from cluster.control.sign_ins import SignInService
from cluster.ledger.projection import Projection
from cluster.ledger.reader import Reader
from cluster.ledger.state import Decide
from cluster.ledger.stores import open_store
from cluster.protocol.actual_state import ActualState
from cluster.protocol.callers import BootInfo, Caller
from cluster.protocol.heartbeat import Heartbeat, HeartbeatReply
from cluster.protocol.reconcile import ReconcileStatus
from cluster.protocol.snapshot import READ_ONLY

_FOLLOW_EVERY_S = 1


class _ReadOnlyPlane(ControlPlane):
    async def commit(self, author: str, decide: Decide) -> None:
        raise Forbidden(*READ_ONLY)

    def gateways_serve(self, booking_id: str) -> bool:
        return True


class _TemporarySignIns(SignInService):
    """These sign-ins are kept in a state of their own, and end with the process."""

    def __init__(self, plane: ControlPlane) -> None:
        super().__init__(plane)
        self.state, self._plane = SCHEMA.new_state(), plane
        plane.credentials.take_sign_ins_from(self.state)

    async def _change(self, caller: Caller, decide: Decide) -> None:
        self.state.follow(decide(self.state, now := utc_now()), now, caller.key)
        self.state.take_changes()
        self._plane.publish()
        await self._plane.publisher.until_known()


class ReadOnlyLedger(Ledger):
    _plane_class = _ReadOnlyPlane

    def __init__(self, config: Config, paths: Paths, boot: BootInfo) -> None:
        super().__init__(config, paths, boot)
        plane = self.plane
        # Reports are as of the last record, since what has happened after it is not known here.
        plane.clock = lambda: plane.state.status.changed_at or utc_now()
        plane.cluster.actual, plane.cluster.status = ActualState(), ReconcileStatus(settled=True)
        plane.services.sign_ins = _TemporarySignIns(plane)
        plane.publisher.publish(read_only=True)
        plane.publish()

    async def report(self, heartbeat: Heartbeat) -> HeartbeatReply | None:
        """Answers with the real time, by which keys and sign-ins expire however old the last record is."""
        reply = await super().report(heartbeat)
        return reply and reply._replace(now=utc_now())

    def _read(self, config: Config, paths: Paths) -> Reader:
        projection = Projection(SCHEMA, paths.projection, read_only=True)
        reader = Reader(open_store(config.ledger, paths.ledger), projection, load="state")
        reader.check_skipped()
        return reader

    async def _serve_waitlist(self) -> None:
        """The ledger that writes does this."""

    async def _keep_log(self) -> None:
        await self.upkeep.load_history()

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(_FOLLOW_EVERY_S)
            try:
                self.plane.reader.catch_up()
            except (SlotbookError, OSError) as error:
                self.plane.damage = explain(error)
            self.plane.publish()
