"""The reader keeps the ledger state and the projection in step with the log. Its scrubber checks what it skips."""

import hashlib
import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Literal

from pydantic import TypeAdapter, ValidationError

from cluster.common import files
from cluster.ledger import segments
from cluster.ledger.checkpoints import Checkpoints
from cluster.ledger.log import DamagedLog, Log, Position
from cluster.ledger.projection import Projection
from cluster.ledger.records import Record
from cluster.ledger.stores import Store

logger = logging.getLogger(__name__)
_SAY_EVERY_S = 30
_BLOCK = 1000
_SAVE_EVERY_BLOCKS = 100
_FILE = "checked.json"
_DIGESTS = TypeAdapter(dict[int, int])

Load = Literal["nothing", "state", "history"]
"""A reader takes this much from a checkpoint in the store. With only the state, its projection is deferred."""


class Reader:
    def __init__(self, store: Store, projection: Projection, *, load: Load = "history") -> None:
        """Starts from the projection if that is recent and of this very log, or else from a checkpoint or record 1."""
        self.log, self.projection = Log(store, projection.schema), projection
        acknowledged = self.log.last_acknowledged().number
        self._resume()
        if load != "nothing" and (not self.log.position.number or self._is_far_from(acknowledged)):
            self._skip_to_checkpoint(load)
            if self._is_far_from(acknowledged):
                count = acknowledged - self.log.position.number
                logger.warning("Replaying %d records, since this release has no checkpoint of them.", count)
        self.scrubber = Scrubber(self.log, projection)
        self._checkpoint = self.log.position.number
        self.catch_up(acknowledged)

    def check_skipped(self) -> None:
        """Raises if any loose record is damaged that the checkpoint spared this reader from replaying."""
        for _ in self.scrubber.check(self._checkpoint):
            pass

    def catch_up(self, acknowledged: int = 0) -> None:
        """Applies the records that the log has gained. They must reach the number `acknowledged`."""
        said_s = time.monotonic()
        for record in self.log.replay(acknowledged):
            self.take(record)
            if record.number < acknowledged and time.monotonic() - said_s > _SAY_EVERY_S:
                logger.warning("Replayed the log up to record %d of %d.", record.number, acknowledged)
                said_s = time.monotonic()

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

    def _resume(self) -> None:
        """Takes the projection's position and state, after emptying it if it is not of this log."""
        projection = self.projection
        state = projection.restore() if self.log.resume(projection.position) else None
        if state is None:
            # This comes before the reset, since the projection may be all that is left of a damaged record.
            for _ in self.log.check(1, projection.last_known):
                pass
            if projection.position.number:
                logger.warning("The projection does not match the log, so it is made again.")
            self.log.position = Position()
            projection.reset()
        self.state = state or projection.schema.new_state()

    def _is_far_from(self, number: int) -> bool:
        return number - self.log.position.number > 2 * segments.SIZE

    def _skip_to_checkpoint(self, load: Load) -> None:
        checkpoints = Checkpoints(self.log.store)
        for checkpoint in checkpoints.readable(self.projection.schema, after=self.log.position.number):
            if not self.log.resume(checkpoint.position):
                continue
            if load == "state":
                self.projection.defer()
            elif not self.projection.load(partial(checkpoints.download, checkpoint)):
                self._resume()
                continue
            self.state = checkpoint.state
            return


class Scrubber:
    """The scrubber checks the records that a start does not replay.

    Reading years of records at every start would take hours. So each block of records that has been read is noted with
    a digest of its files' sizes and times, and a start reads only the blocks whose digest is new, and no segment.
    """

    def __init__(self, log: Log, projection: Projection) -> None:
        self._log = log
        self._projection = projection
        self._checked: dict[int, int] = {}
        """Each block's digest from when it was last found whole is kept under the number of its first record."""
        if projection.source:
            with suppress(OSError, ValidationError):
                self._checked = _DIGESTS.validate_json((projection.source / _FILE).read_bytes())

    def check(self, last: int, *, everything: bool = False) -> Iterator[None]:
        """Checks the records up to `last`, in short steps. With `everything`, it reads segments and all blocks."""
        packed = max((block[-1] for block in segments.listed(self._log.store)), default=0)
        if everything and packed:
            yield from self._log.check(1, packed)
        self._checked = {first: digest for first, digest in self._checked.items() if first > packed}
        digests: defaultdict[int, int] = defaultdict(int)
        for count, (number, stamp) in enumerate(self._log.store.stamps() if last >= _BLOCK else ()):
            digest = hashlib.blake2b(f"{number} {stamp}".encode(), digest_size=8).digest()
            digests[number - (number - 1) % _BLOCK] ^= int.from_bytes(digest)
            if count % _BLOCK == 0:
                yield
        for first in range(packed + 1, last + 1, _BLOCK):
            if not everything and self._checked.get(first) == digests[first]:
                continue
            try:  # A record on either side ties the block to its neighbours.
                yield from self._log.check(max(packed + 1, first - 1), min(last, first + _BLOCK))
            except DamagedLog:  # A disk's own decay changes no digest, and must stop the next start all the same.
                self._checked.pop(first, None)
                self._save()
                raise
            if first + _BLOCK - 1 <= last:
                self._checked[first] = digests[first]
                if first // _BLOCK % _SAVE_EVERY_BLOCKS == 0:
                    self._save()
        self._save()

    def _save(self) -> None:
        if self._projection.source and self._projection.is_on_disk:
            with suppress(OSError):  # The next start then reads more.
                files.replace(self._projection.source / _FILE, _DIGESTS.dump_json(self._checked))
