"""The reader keeps the ledger state and the projection in step with the log."""

import logging

from cluster.ledger.log import DamagedLog, Log
from cluster.ledger.projection import Projection
from cluster.ledger.records import Record
from cluster.ledger.scrubber import Scrubber
from cluster.ledger.stores import Store

logger = logging.getLogger(__name__)


class Reader:
    def __init__(self, store: Store, projection: Projection) -> None:
        """Starts from the projection's checkpoint if that is of this very log, and otherwise from the first record."""
        self.log = Log(store, projection.schema)
        self.projection = projection
        acknowledged = self.log.last_acknowledged().number
        state = projection.restore() if self.log.resume(projection.position) else None
        if state is None:
            # This comes before the reset, since the projection may be all that is left of a damaged record.
            for _ in self.log.check(1, projection.last_known):
                pass
            if projection.position.number:
                logger.warning("The projection does not match the log, so it is made again from the first record.")
            self.log = Log(store, projection.schema)
            projection.reset()
        self.state = state or projection.schema.new_state()
        self.scrubber = Scrubber(self.log, projection)
        self._checkpoint = self.log.position.number
        self.catch_up(acknowledged)

    def check_skipped(self) -> None:
        """Raises if any record is damaged that the checkpoint spared this reader from replaying."""
        for _ in self.scrubber.check(self._checkpoint):
            pass

    def catch_up(self, acknowledged: int = 0) -> None:
        """Applies the records that the log has gained. They must reach the number `acknowledged`."""
        for record in self.log.replay(acknowledged):
            self.take(record)

    def take(self, record: Record) -> None:
        """Applies the record that the log has just read or written to the state and the projection."""
        try:
            for change in record.changes:
                self.state.apply(change)
        except LookupError as error:
            raise DamagedLog(
                f"Record {record.number} of the ledger names {error}, which does not exist or has ended. "
                "Restore the ledger from a backup, or run `slotbook ledger repair`."
            ) from None
        self.projection.fold(record, self.log.position, self.state.take_changes())
