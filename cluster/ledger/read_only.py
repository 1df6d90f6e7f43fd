"""A ledger that follows a log and never writes. It needs no Ray, and may run beside the one that does write."""

import asyncio
from datetime import datetime

from cluster.common.clock import utc_now
from cluster.common.errors import Forbidden, SlotbookError, explain
from cluster.common.paths import Paths
from cluster.config.schema import Config
from cluster.ledger.actor import Ledger
from cluster.ledger.projection import Projection
from cluster.ledger.reader import Reader
from cluster.ledger.state import LedgerState
from cluster.ledger.stores import open_store
from cluster.ledger.writer import Decide
from cluster.protocol.callers import BootInfo, Caller
from cluster.protocol.heartbeat import Heartbeat, HeartbeatReply
from cluster.protocol.reconcile import ActualState, ReconcileStatus
from cluster.protocol.snapshot import READ_ONLY, SnapshotVersion

_FOLLOW_EVERY_S = 1


class ReadOnlyLedger(Ledger):
    def __init__(self, config: Config, paths: Paths, boot: BootInfo) -> None:
        super().__init__(config, paths, boot)
        # Its reports are as of the last record: what happened since is not known here.
        self._clock = lambda: self._books.status.changed_at or utc_now()
        self._observed, self._outlook = ActualState(), ReconcileStatus(settled=True)
        self._books_of_sign_ins = LedgerState()  # its own, which end with it
        self._publisher.publish(read_only=True)
        self._publish()

    async def report(self, report: Heartbeat) -> HeartbeatReply:
        """Keys and sign-ins expire by the real time, however old the last record is."""
        return (await super().report(report))._replace(now=utc_now())

    async def _change_sign_ins(self, caller: Caller, decide: Decide) -> None:
        books, now = self._books_of_sign_ins, utc_now()
        books.follow(decide(books, now), now, caller.key)
        books.take_changes()
        self._publish()
        await self._publisher.until_known()

    def _read(self, config: Config, paths: Paths) -> Reader:
        reader = Reader(open_store(config.ledger, paths.ledger), Projection(paths.projection, read_only=True))
        reader.check_skipped()
        return reader

    async def _commit(self, actor: str, decide: Decide) -> None:
        raise Forbidden(*READ_ONLY)

    def _is_announced(self, version: SnapshotVersion | None, now: datetime) -> bool:
        return True

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(_FOLLOW_EVERY_S)
            try:
                self._reader.catch_up()
            except (SlotbookError, OSError) as error:
                self._damage = explain(error)
            self._publish()
