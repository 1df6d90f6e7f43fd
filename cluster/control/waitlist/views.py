"""These views show an entry of the waitlist, what joining would do, and the demand that has found no room."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from cluster.booking.offers import OfferCatalog
from cluster.common.errors import Refusal
from cluster.control.bookings.records import LIVE_BOOKINGS
from cluster.control.bookings.views import QuoteView, quote_view
from cluster.control.common.confirmations import Preview, code_for
from cluster.control.keys.records import owner_keys
from cluster.control.waitlist.records import Entry, EntryState, all_entries
from cluster.ledger.state import LedgerState
from cluster.protocol.booking import BookingKind


class EntryTerms(BaseModel):
    tenant: str
    kind: BookingKind
    model: str | None = Field(description="Null for bare GPUs")
    gpus: float = Field(description="The devices that it would take. A seat takes a part of one")
    gpu_type: str | None
    tokens_per_s: float | None
    streams: int | None
    duration_s: float
    start: datetime = Field(description="The earliest that will do")
    deadline: datetime = Field(description="The latest end that will do")
    waits_until: datetime = Field(description="It lapses then")
    max_price_nanos: int


class Hindrance(BaseModel):
    code: str
    message: str


class EntryView(EntryTerms):
    id: str
    state: EntryState
    member: str | None = Field(description="The member who made it")
    owner_keys: list[str] = Field(description="The key that made it, and that key's maker")
    made_at: datetime
    ended_at: datetime | None
    booking: str | None = Field(description="The id of its booking, once it is booked")
    hindrance: Hindrance | None = Field(description="What keeps it waiting, unless that is a lack of room")
    reason: str | None = Field(description="Why it lapsed")


class JoinPreview(Preview, EntryTerms):
    quote: QuoteView | None = Field(description="If it has room already, it is booked at once on these terms")


class UnmetDemand(EntryTerms):
    id: str
    state: Literal["waiting", "lapsed"]


def entry_view(state: LedgerState, entry: Entry, hindrance: Refusal | None = None) -> EntryView:
    hindrance = hindrance if entry.state == "waiting" else None
    return EntryView(
        **dict(_terms(entry)),
        id=entry.id,
        state=entry.state,
        member=entry.terms.member,
        owner_keys=list(owner_keys(state, entry.made_by)),
        made_at=entry.made_at,
        ended_at=entry.ended_at,
        booking=entry.booking if entry.state == "booked" else None,
        hindrance=Hindrance(code=hindrance.code, message=hindrance.message) if hindrance else None,
        reason=entry.reason,
    )


def join_preview(state: LedgerState, catalog: OfferCatalog, entry: Entry) -> JoinPreview:
    """A confirmation holds if room comes or goes meanwhile, since either outcome is within the entry's terms."""
    booking, request = state[LIVE_BOOKINGS].get(entry.booking), entry.terms.request
    return JoinPreview(
        **dict(_terms(entry)),
        quote=quote_view(state, catalog, [booking], None) if booking else None,
        confirmation=code_for("wait", request, entry.terms.latest_start.timestamp(), entry.terms.notice),
    )


def unmet_demand(state: LedgerState, start: datetime, end: datetime, most: int) -> list[UnmetDemand]:
    """Returns the entries for some of that time which wait or have waited in vain, by their earliest starts."""
    entries = (entry for entry in all_entries(state) if entry.earliest_start < end and start < entry.deadline)
    unmet = [
        e for e in entries if e.state == "waiting" or (e.state == "lapsed" and e.waits_until < (e.ended_at or end))
    ]
    found = (UnmetDemand.model_validate(dict(_terms(e), id=e.id, state=e.state)) for e in unmet[-most:])
    return sorted(found, key=lambda demand: demand.start)


def _terms(entry: Entry) -> EntryTerms:
    request, seat = entry.terms.request, entry.terms.request.seat
    return EntryTerms(
        tenant=request.tenant,
        kind=request.kind,
        model=request.model or None,
        gpus=entry.terms.gpus,
        gpu_type=request.gpu_type,
        tokens_per_s=seat and seat.tokens_per_s,
        streams=seat and seat.streams,
        duration_s=request.duration.total_seconds(),
        start=entry.earliest_start,
        deadline=entry.deadline,
        waits_until=entry.waits_until,
        max_price_nanos=request.max_price_nanos or 0,
    )
