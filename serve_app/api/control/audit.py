"""This route pages through the audit log."""

from typing import Annotated

from fastapi import APIRouter, Query

from cluster.control.audit import AuditView
from serve_app.api.control.dependencies import STAFF_ONLY, Page, TheServices

router = APIRouter(tags=["reports"], dependencies=STAFF_ONLY)

EntryId = Annotated[int | None, Query(ge=0, lt=2**63)]


@router.get("/audit")
async def audit_trail(
    services: TheServices,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    before: EntryId = None,
    after: EntryId = None,
) -> Page[AuditView]:
    """Newest first. `before` pages back in time. `after` gives the entries that came next after that one."""
    entries, has_more = await services.audit.page(limit, before, after)
    return Page(data=entries, has_more=has_more)
