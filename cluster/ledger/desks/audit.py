"""The audit trail."""

from contextlib import suppress

from cluster.common.errors import Unavailable
from cluster.common.event_loop import in_slices
from cluster.ledger import trail
from cluster.ledger.desks.desk import Desk
from cluster.ledger.records import QuarantineCleared
from cluster.ledger.views.audit import AuditView, audit_view
from cluster.protocol.callers import Caller


class AuditDesk(Desk):
    async def audit_trail(
        self, limit: int, before: int | None = None, after: int | None = None
    ) -> tuple[list[AuditView], bool]:
        entries, has_more = trail.page(self._reader.projection.db, limit, before, after)
        return [
            audit_view(self._books, self._reader.booking, entry) async for entry in in_slices(entries, 50)
        ], has_more

    async def record_cleared_quarantine(self, caller: Caller, device: str) -> None:
        """The device is back in service already, so a ledger that cannot be written is no reason to report failure."""
        with suppress(Unavailable):
            await self._commit(caller.key, lambda books, now: [QuarantineCleared(device=device)])
