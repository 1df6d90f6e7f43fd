"""The audit trail."""

from cluster.ledger import trail
from cluster.ledger.desks.desk import Desk
from cluster.ledger.views.audit import AuditView, audit_view


class AuditDesk(Desk):
    async def audit_trail(
        self, limit: int, before: int | None = None, after: int | None = None
    ) -> tuple[list[AuditView], bool]:
        entries, has_more = trail.page(self._reader.projection.db, limit, before, after)
        return [audit_view(self._books, self._reader.booking, entry) for entry in entries], has_more
