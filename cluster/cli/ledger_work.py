"""These functions do the work of the `slotbook ledger` commands, and open the ledger before a start."""

from collections import deque
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from cluster.cli.output import note, say
from cluster.common.clock import utc_now
from cluster.common.errors import SlotbookError
from cluster.common.paths import Paths, expand_user
from cluster.common.units import format_time
from cluster.config.file import load_config
from cluster.config.schema import Config, LedgerConfig
from cluster.control.bookings.history import booking_ids, look_up_booking
from cluster.control.bookings.records import LIVE_BOOKINGS
from cluster.control.common.accounts import TENANTS
from cluster.control.invoices.checks import invoice_violations
from cluster.control.plane.integrity import LedgerRepair, violations
from cluster.control.registry import SCHEMA
from cluster.deploy import state_dir
from cluster.ledger import checkpoints, journal_file, location, segments
from cluster.ledger.copying import copy_log
from cluster.ledger.log import Log
from cluster.ledger.migrations import TORN_SUFFIX
from cluster.ledger.next_projection import NextProjection
from cluster.ledger.projection import Projection, of_other_releases
from cluster.ledger.reader import Reader
from cluster.ledger.state import LedgerState
from cluster.ledger.stores import Folder, Store, open_store, require_safe_store


def find(config_file: Path | None, paths: Paths) -> LedgerConfig:
    """Returns where the log is: as the configuration file says, or else as it was at the last start."""
    return load_config(config_file).ledger if config_file else location.remembered(paths)


def require_ledger(config: LedgerConfig, paths: Paths) -> Store:
    store = open_store(config, paths.ledger)
    if not (store.has_later(0, thorough=True) or _last_known(store, paths)):
        raise SlotbookError(f"There is no ledger at {store}. Check --state-dir and --config.")
    return store


def verify(config_file: Path | None, state: Path | None) -> None:
    paths = Paths.find(state)
    store = require_ledger(find(config_file, paths), paths)
    for damage in (journals := list(journal_file.damage_in(paths))):
        note(damage)
    known = _last_known(store, paths)
    whole = Reader(store, Projection(SCHEMA), load="nothing")
    whole.catch_up(known)
    ended = booking_ids(db := whole.projection.db, live=False)
    bookings = filter(None, (look_up_booking(whole.state, db, name) for name in ended))
    if wrong := [*violations(whole.state, bookings), *invoice_violations(whole.state, db)]:
        raise SlotbookError(f"The ledger is not sound: {'; '.join(wrong[:10])}.")
    _require_true_checkpoint(whole, paths)
    counts = f"{len(whole.state[TENANTS])} tenants, {len(ended) + len(whole.state[LIVE_BOOKINGS])} bookings"
    names = *store.sizes(), *store.names(segments.FOLDER)
    if kept := sorted(name for name in names if name.endswith((segments.DAMAGED_SUFFIX, TORN_SUFFIX))):
        note(f"{store} keeps {len(kept)} records that were damaged, and have been replaced: {', '.join(kept[:10])}.")
    headers = (segments.peek(store, block.start) for block in reversed(segments.listed(store)))
    if summed := next((header for header in headers if header and header.is_summed), None):
        note(f"Up to {format_time(summed.changed_at)}, the log has the totals of runs, and not each single one.")
    if journals:
        raise SlotbookError(f"The log is whole, but {len(journals)} of the usage journals are not.")
    say(f"The ledger is whole: {whole.log.position.number} records, {counts}.")


def backup(config_file: Path | None, state: Path | None, to: str, endpoint: str | None) -> None:
    paths = Paths.find(state)
    config = find(config_file, paths)
    store = require_ledger(config, paths)
    known = _last_known(store, paths)
    _copy(store, _place(to, endpoint, config))
    if known:  # The copy ends silently if the last records are missing.
        Log(store, SCHEMA).checksum_of(known)


def restore(config_file: Path | None, state: Path | None, source: str, endpoint: str | None) -> None:
    paths = Paths.find(state)
    config, earlier = find(config_file, paths), location.remembered(paths)
    origin = _place(source, endpoint, earlier if earlier.url == source.rstrip("/") else config)
    if not origin.has_later(0, thorough=True):
        raise SlotbookError(f"There is no ledger at {origin}. Name the folder or prefix that holds the records.")
    # Reading it all first keeps the beginning of a damaged backup from passing for a whole ledger.
    deque(Log(origin, SCHEMA).replay(), maxlen=0)
    with state_dir.claim(paths):
        _copy(origin, store := open_store(config, paths.ledger))
        location.remember(paths, config)
        if (known := _last_known(store, paths)) > location.length(store):
            note(f"This ledger once had {known} records. Run `slotbook ledger repair` to go on without the last ones.")
        elif (known := Log(origin, SCHEMA).last_acknowledged().number) > location.length(store):
            note(f"{origin} once had {known} records. Its last ones were deleted, or were not copied there.")


def repair(config_file: Path | None, state: Path | None, *, dry_run: bool) -> None:
    paths = Paths.find(state)
    config = find(config_file, paths)
    store = require_ledger(config, paths)
    location.require_no_loss(paths, config)
    with state_dir.claim(paths):
        planned = LedgerRepair(store, Projection(SCHEMA, paths.projection, read_only=True))
        if not planned.report:
            return say("No record is damaged, so there is nothing to repair.")
        say("\n".join(planned.report))
        if dry_run:
            return say("Nothing was changed.")
        for kept in planned.carry_out(paths.projection, utc_now()):
            say(f"Kept {kept}.")
    return say("The log is repaired. An earlier backup may no longer match it, so back it up to a new place.")


def prepare(config_file: Path | None, state: Path | None) -> None:
    paths = Paths.find(state)
    store, projection = require_ledger(find(config_file, paths), paths), NextProjection(paths.projection)
    if not of_other_releases(paths.projection):
        return say(f"{paths.projection} holds no projection of another release, so there is nothing to prepare.")
    with projection.claim():
        if not projection.prepare(store, SCHEMA):
            raise SlotbookError(f"{projection.folder} cannot be written. Make room for it, and try again.")
    return say("This release is prepared. At its start it replays only the records that are written from now on.")


def _last_known(store: Store, paths: Paths) -> int:
    """Returns the number of the last record that is known to have been acknowledged."""
    return max(Log(store, SCHEMA).last_acknowledged().number, location.last_projected(paths))


def _require_true_checkpoint(whole: Reader, paths: Paths) -> None:
    """Raises if a start from the projection, or from the store's checkpoint, would differ from a whole replay."""
    store = whole.log.store
    if (saved := Projection(SCHEMA, paths.projection, read_only=True)).position.number:
        if saved.restore() is None:
            note(f"The checkpoint in {paths.projection} is damaged. The next start makes it again from the log.")
        _require_same(whole, Reader(store, saved), str(paths.projection))
    if checkpoints.Checkpoints(store).listed():
        _require_same(whole, Reader(store, Projection(SCHEMA)), f"{store}/{checkpoints.FOLDER}")


def _require_same(whole: Reader, quick: Reader, source: str) -> None:
    with suppress(SlotbookError):  # A server may be writing, and what it adds now is not being judged.
        whole.catch_up()
        quick.catch_up()
    if quick.log.position == whole.log.position:
        history = (name for name, _ in whole.projection.digests().items() - quick.projection.digests().items())
        if tables := [*whole.state.differences(quick.state), *sorted(history)]:
            raise SlotbookError(
                f"The log is whole, but the checkpoint differs from it in {', '.join(tables)}. Stop Slotbook and "
                f"delete {source}; the next start makes it again."
            )


def _place(text: str, endpoint: str | None, like: LedgerConfig) -> Store:
    """Opens a backup's folder or bucket. A bucket takes other settings from `like`, if that is of the same kind."""
    if "://" not in text:
        return Folder(expand_user(text).resolve())
    like = like if like.is_on_hub != text.startswith("s3://") else LedgerConfig()
    try:
        config = LedgerConfig.model_validate(dict(like) | {"url": text, "endpoint": endpoint or like.endpoint})
    except ValidationError as error:
        problem = error.errors()[0]
        raise SlotbookError(f"{problem['loc'][0]}: {problem['msg'].removeprefix('Value error, ')}.") from None
    return open_store(config, Path())


def _copy(source: Store, target: Store) -> None:
    require_safe_store(target)
    copied = copy_log(log := Log(source, SCHEMA), Log(target, SCHEMA))
    more = ", and later ones of its own" if target.has_later(log.position.number, thorough=False) else ""
    say(f"Copied {copied} records. {target} now has all {log.position.number} of {source}{more}.")


def open_for_serving(config: Config, paths: Paths) -> LedgerState:
    """Opens and checks the ledger before the actor does, so that whatever is wrong is said at once.

    If there is a projection, it leaves that up to date, so the actor has nothing to replay.
    """
    store = open_store(config.ledger, paths.ledger)
    location.require_no_loss(paths, config.ledger)
    require_safe_store(store)
    if of_other_releases(paths.projection):
        _renew(NextProjection(paths.projection), store)
    reader = Reader(store, Projection(SCHEMA, paths.projection), load="state")
    reader.check_skipped()
    reader.projection.db.close()
    location.remember(paths, config.ledger)
    return reader.state


def _renew(projection: NextProjection, store: Store) -> None:
    """Replaces another release's projection, which stays usable until this one's is complete."""
    with projection.claim():
        if not projection.folder.exists():
            note(
                "This release replays the log once before it serves. If that takes too long, stop it, start the "
                "earlier release again, and meanwhile run `slotbook ledger prepare` with this one."
            )
        projection.prepare(store, SCHEMA)
        projection.adopt()
