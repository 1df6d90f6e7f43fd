"""The books and the projection, kept in step with the log."""

import logging

from cluster.ledger.log import DamagedLog, Log
from cluster.ledger.projection import Projection
from cluster.ledger.records import Record
from cluster.ledger.scrubber import Scrubber
from cluster.ledger.state import LedgerState
from cluster.ledger.stores import Store
from cluster.protocol.booking import Booking

logger = logging.getLogger(__name__)


class Reader:
    def __init__(self, store: Store, projection: Projection) -> None:
        """From the projection's checkpoint, if that is of this very log; else from the first record."""
        self.log = Log(store)
        self.projection = projection
        acknowledged = self.log.last_acknowledged().number
        books = projection.restore() if self.log.resume(projection.position) else None
        if books is None:
            # This comes before the reset, since the projection may be all that is left of a damaged record.
            for _ in self.log.check(1, projection.last_known):
                pass
            if projection.position.number:
                logger.warning("The projection does not match the log, so it is made again from the first record.")
            self.log = Log(store)
            projection.reset()
        self.state = books or LedgerState()
        self.scrubber = Scrubber(self.log, projection)
        self._checkpoint = self.log.position.number
        self.catch_up(acknowledged)

    def check_skipped(self) -> None:
        """Raises if any record is damaged that the checkpoint spared this reader from replaying."""
        for _ in self.scrubber.check(self._checkpoint):
            pass

    def catch_up(self, acknowledged: int = 0) -> None:
        for record in self.log.replay(acknowledged):
            self.take(record)

    def take(self, record: Record) -> None:
        """The record at the log's position."""
        try:
            for change in record.changes:
                self.state.apply(change)
        except LookupError as error:
            raise DamagedLog(
                f"Record {record.number} of the ledger names {error}, which does not exist or has ended. "
                "Restore the ledger from a backup, or run `slotbook ledger repair`."
            ) from None
        self.projection.fold(record, self.log.position, self.state.take_changes())

    def booking(self, booking_id: str) -> Booking | None:
        if booking_id in self.state.ended:  # perhaps by a change that is still being decided
            return self.state.ended[booking_id].value
        return self.state.live.get(booking_id) or self.projection.ended_booking(booking_id)
