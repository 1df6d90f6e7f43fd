"""The books and the projection, kept in step with the log."""

import logging
import time
from collections.abc import Iterator

from cluster.booking.booking import Booking
from cluster.ledger.books import Books
from cluster.ledger.log import DamagedLog, Log
from cluster.ledger.projection import Projection
from cluster.ledger.records import Record
from cluster.ledger.stores import Store

logger = logging.getLogger(__name__)

_AUDIT_AT_START_S = 1.5
_AUDITED_AT_LEAST = 20


class Reader:
    def __init__(self, store: Store, projection: Projection) -> None:
        """From the projection's checkpoint, if that is of this very log; else from the first record."""
        self.log = Log(store)
        self.projection = projection
        books = projection.restore() if self.log.resume(projection.position) else None
        if books is None:
            if projection.position.number:
                logger.warning("The projection does not match the log, so it is made again from the first record.")
            self.log = Log(store)
            projection.reset()
        self.books = books or Books()
        self.unaudited: Iterator[None] = self.log.audit(self.log.position)
        """Checks, a step for each, the records that the checkpoint stands for."""
        self.catch_up()

    def audit_recent(self) -> None:
        """As far back as a start can afford."""
        deadline = time.monotonic() + _AUDIT_AT_START_S
        for count, _ in enumerate(self.unaudited):
            if count >= _AUDITED_AT_LEAST and time.monotonic() > deadline:
                return

    def catch_up(self) -> None:
        for record in self.log.replay():
            self.take(record)

    def take(self, record: Record) -> None:
        """The record at the log's position."""
        try:
            for change in record.changes:
                self.books.apply(change)
        except LookupError as error:
            raise DamagedLog(
                f"Record {record.number} of the ledger names {error}, which does not exist or has ended. "
                "Restore the ledger from a backup."
            ) from None
        self.projection.fold(record, self.log.position, self.books.take_changes())

    def booking(self, booking_id: str) -> Booking | None:
        if booking_id in self.books.ended:  # perhaps by a change that is still being decided
            return self.books.ended[booking_id].value
        return self.books.live.get(booking_id) or self.projection.ended_booking(booking_id)
