"""A state directory remembers which log it goes with, so that a slip in the configuration cannot start an empty one."""

from bisect import bisect_left

from pydantic import ValidationError

from cluster.common import files
from cluster.common.errors import SlotbookError
from cluster.common.paths import Paths
from cluster.config.schema import LedgerConfig
from cluster.ledger import segments
from cluster.ledger.projection import Projection
from cluster.ledger.schema import Schema
from cluster.ledger.stores import Folder, Store, name_of, open_store


def remembered(paths: Paths) -> LedgerConfig:
    """Returns where the log was at the last start."""
    try:
        return LedgerConfig.model_validate_json(paths.bucket.read_bytes()) if paths.bucket.exists() else LedgerConfig()
    except ValidationError:
        raise SlotbookError(
            f"{paths.bucket}, which says where the ledger is, is damaged. Move it elsewhere, and try again with the "
            "--config that names the ledger."
        ) from None


def remember(paths: Paths, config: LedgerConfig) -> None:
    if config != remembered(paths):
        files.replace(paths.bucket, config.model_dump_json(exclude_defaults=True).encode())


def require_no_loss(paths: Paths, config: LedgerConfig) -> None:
    """Refuses a configuration that moves the log to a place which lacks its records."""
    if (earlier := remembered(paths)).url == config.url:
        return
    new = open_store(config, paths.ledger)
    # The bucket that was left may be out of reach; the projection knows how long its log was.
    known = last_projected(paths) if earlier.url else length(Folder(paths.ledger))
    if length(new) < max(known, bool(earlier.url)):
        raise SlotbookError(
            f"This state directory's ledger is in {earlier.url or paths.ledger}, and the configuration names {new}, "
            f"which lacks its records. Copy them with `slotbook ledger restore {earlier.url or paths.ledger}` and the "
            "same --config and --state-dir, or use another --state-dir."
        )


def length(store: Store) -> int:
    """Returns the number of the store's last record, which it finds by bisection instead of listing them all."""

    def lacks(number: int) -> bool:
        return not (store.has(name_of(number)) or segments.is_packed(store, number))

    absent = 1
    while not lacks(absent):
        absent *= 2
    return bisect_left(range(absent), True, absent // 2 + 1, key=lacks) - 1


def last_projected(paths: Paths) -> int:
    """Returns the number of the last record that a projection in this state directory has seen."""
    return Projection(Schema(), paths.projection, read_only=True).last_known
