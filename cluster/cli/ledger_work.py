"""What slotbook ledger does."""

from collections import deque
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from cluster import state_dir
from cluster.cli.output import note, say
from cluster.config import Config, LedgerConfig
from cluster.config_file import load_config
from cluster.errors import SlotbookError
from cluster.ledger import location
from cluster.ledger.books import Books
from cluster.ledger.invariants import violations
from cluster.ledger.log import Log
from cluster.ledger.projection import Projection
from cluster.ledger.reader import Reader
from cluster.ledger.stores import Folder, Store, open_store, require_no_overwrites
from cluster.paths import Paths, expanded


def find(config_file: Path | None, paths: Paths) -> LedgerConfig:
    return load_config(config_file).ledger if config_file else location.remembered(paths)


def require_ledger(config: LedgerConfig, paths: Paths) -> Store:
    store = open_store(config, paths.ledger)
    if not store.has_later(0, thorough=True):
        raise SlotbookError(f"There is no ledger at {store}. Check --state-dir and --config.")
    return store


def verify(config_file: Path | None, state: Path | None) -> None:
    paths = Paths.find(state)
    store = require_ledger(find(config_file, paths), paths)
    whole = Reader(store, Projection())
    ended = whole.projection.booking_ids(live=False)
    if wrong := violations(whole.books, filter(None, map(whole.booking, ended))):
        raise SlotbookError(f"The ledger is not sound: {'; '.join(wrong[:10])}.")
    if whole.log.has_torn_tail:
        raise SlotbookError(f"Record {whole.log.position.number + 1}, the last, is torn. The next start drops it.")
    _require_true_checkpoint(whole, paths)
    counts = f"{len(whole.books.tenants)} tenants, {len(ended) + len(whole.books.live)} bookings"
    say(f"The ledger is whole: {whole.log.position.number} records, {counts}.")


def backup(config_file: Path | None, state: Path | None, to: str, endpoint: str | None) -> None:
    paths = Paths.find(state)
    config = find(config_file, paths)
    _copy(require_ledger(config, paths), _place(to, endpoint, config))


def restore(config_file: Path | None, state: Path | None, source: str, endpoint: str | None) -> None:
    paths = Paths.find(state)
    config, earlier = find(config_file, paths), location.remembered(paths)
    origin = _place(source, endpoint, earlier if earlier.url == source.rstrip("/") else config)
    if not origin.has_later(0, thorough=True):
        raise SlotbookError(f"There is no ledger at {origin}. Name the folder or prefix that holds the records.")
    deque(Log(origin).replay(), maxlen=0)  # the first part of a damaged backup would pass for a whole ledger
    with state_dir.claim(paths):
        _copy(origin, open_store(config, paths.ledger))
        location.remember(paths, config)


def _require_true_checkpoint(whole: Reader, paths: Paths) -> None:
    if not (saved := Projection(paths.projection, read_only=True)).position.number:
        return
    quick = Reader(whole.log.store, saved)
    with suppress(SlotbookError):  # a server may be writing, and what it adds now is not being judged
        whole.catch_up()
        quick.catch_up()
    if quick.log.position == whole.log.position and (tables := whole.books.differences(quick.books)):
        raise SlotbookError(
            f"The log is whole, but the checkpoint differs from it in {', '.join(tables)}. Stop Slotbook and delete "
            f"{paths.projection}; the next start makes it again."
        )


def _place(text: str, endpoint: str | None, like: LedgerConfig) -> Store:
    if "://" not in text:
        return Folder(expanded(text).resolve())
    try:
        config = LedgerConfig.model_validate(dict(like) | {"url": text, "endpoint": endpoint or like.endpoint})
    except ValidationError as error:
        problem = error.errors()[0]
        raise SlotbookError(f"{problem['loc'][0]}: {problem['msg'].removeprefix('Value error, ')}.") from None
    return open_store(config, Path())


def _copy(source: Store, target: Store) -> None:
    require_no_overwrites(target)
    copied = (log := Log(source)).copy_to(target)
    more = ", and later ones of its own" if target.has_later(log.position.number, thorough=False) else ""
    say(f"Copied {copied} records. {target} now has all {log.position.number} of {source}{more}.")


def open_for_serving(config: Config, paths: Paths) -> Books:
    """Ahead of the actor, so that whatever is wrong is said at once. It leaves the checkpoint up to date."""
    store = open_store(config.ledger, paths.ledger)
    location.require_no_loss(paths, config.ledger)
    require_no_overwrites(store)
    reader = Reader(store, Projection(paths.projection))
    reader.audit_recent()
    reader.projection.db.close()
    location.remember(paths, config.ledger)
    if reader.log.has_torn_tail:
        note(f"Record {reader.log.position.number + 1} of the ledger, the last, is torn, and will be dropped.")
    return reader.books
