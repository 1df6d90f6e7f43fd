"""These tests keep the log in a real S3 server, and run the commands that move it about."""

import shutil
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from cluster.common.errors import SlotbookError, Unavailable, explain
from cluster.common.paths import Paths
from cluster.config.schema import LedgerConfig
from cluster.control.bookings.records import LIVE_BOOKINGS
from cluster.control.common.accounts import TENANTS
from cluster.control.registry import SCHEMA
from cluster.ledger import location, stores
from cluster.ledger.log import AnotherWriter, DamagedLog
from cluster.ledger.projection import Projection
from cluster.ledger.reader import Reader
from cluster.ledger.stores import Bucket, Folder, name_of, require_safe_store
from cluster.protocol.callers import OPERATOR
from serve_app.api.responses.store import RunKey, RunStore, new_response_id
from tests.support.compaction import SUM, compact, fill, replayed, totals
from tests.support.local_http import LocalHttp, free_port
from tests.support.world import AS_OPERATOR, World


async def test_background_runs_are_kept_beside_the_log_and_published_once(paths, config):
    world, kept = (
        await World(paths, ledger=config).open(),
        RunStore(stores.SharedStores.open(config, paths).runs),
    )
    kept.accept(
        name := RunKey.of(new_response_id(1, OPERATOR, "gateway_0123abcd"), "acme"), b"{}", {"status": "queued"}
    )
    assert [kept.publish(name, b"first"), kept.publish(name, b"second")] == [b"first"] * 2
    assert ({file.key for file in kept.files()}, kept.accepted(name)) == ({name}, {"status": "queued"})
    assert (await World(elsewhere(paths), ledger=config).open()).state[TENANTS] == world.state[TENANTS]
    kept.delete(name)
    assert (list(kept.files()), kept.result(name), paths.background_runs.exists()) == ([], None, False)


def test_files_are_kept_in_folders_that_can_be_read_in_ranges_and_removed(paths, config):
    for store in (stores.SharedStores.open(kind, paths).files for kind in (config, LedgerConfig())):
        for name in ("file/0", "file/1", "file-output/0"):
            store.create(name, b"0123456789")
        assert (store.read_range("file/1", 2, 3), store.read_range("file/2", 2, 3)) == (b"234", None)
        assert sorted(store.folders()) == ["file", "file-output"]
        for _ in range(2):
            store.delete_folder("file")
        assert [store.read(name) for name in ("file/0", "file/1", "file-output/0")] == [None, None, b"0123456789"]


def elsewhere(paths, name="elsewhere"):
    return Paths(paths.state.with_name(name), paths.cache)


async def test_a_new_machine_starts_from_the_bucket_and_fences_out_the_old(paths, config):
    old = await World(paths, ledger=config).open()
    for number in range(40):
        booking = await old.book(at=60 * (number + 1))
    new = await World(elsewhere(paths), ledger=config).open()
    assert (len(new.state[LIVE_BOOKINGS]), (await new.view(booking)).start, paths.ledger.exists()) == (
        40,
        booking.start,
        False,
    )

    with pytest.raises(Unavailable, match="another writer"):
        await old.book(at=5)
    assert "Another writer" in (await old.ledger.target_state()).fatal
    await new.services.bookings.cancel(AS_OPERATOR, booking.id)


def test_of_racing_writes_exactly_one_is_created(config):
    def attempt(number):
        with suppress(FileExistsError):
            Bucket(config).create("contested", b"%d" % number)
            return number

    require_safe_store(Bucket(config))
    with ThreadPoolExecutor(8) as pool:
        (winner,) = (number for number in pool.map(attempt, range(16)) if number is not None)
    assert Bucket(config).read("contested") == b"%d" % winner


async def test_a_record_missing_from_the_bucket_is_named(paths, config):
    await (await World(paths, ledger=config).open()).book(at=60)
    Bucket(config).delete(name_of(2))
    with pytest.raises(DamagedLog, match=r"Record 2 of the ledger, s3://.* is missing"):
        await World(elsewhere(paths), ledger=config).open()


def test_a_server_that_ignores_the_condition_is_refused(config):
    class Careless(LocalHttp):
        content = b""

        def handle(self, request):
            if request.command == "PUT":
                self.content = request.rfile.read(int(request.headers["content-length"]))
            body = self.content if request.command == "GET" else b""
            request.answer(200, body, etag='"1"', last_modified=request.date_time_string())

    server = Careless()
    try:
        with pytest.raises(SlotbookError, match="overwrites files when asked not to"):
            require_safe_store(Bucket(config.model_copy(update={"endpoint": server.url})))
    finally:
        server.close()


def test_without_credentials_no_client_is_even_made(config, monkeypatch):
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setattr(stores, "S3Store", lambda *arguments, **keywords: pytest.fail("It would have called out"))
    with pytest.raises(SlotbookError, match=r"no credentials .*instance_credentials"):
        Bucket(config)


@pytest.mark.parametrize("wrong", ["secret", "endpoint"])
def test_a_bucket_that_cannot_be_used_is_named_without_the_secret(config, monkeypatch, wrong):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
    closed = {"endpoint": f"http://127.0.0.1:{free_port()}"} if wrong == "endpoint" else {}
    with pytest.raises(OSError, match=f"{config.url} cannot be used") as failure:
        require_safe_store(Bucket(config.model_copy(update=closed)))
    assert "not-the-secret" not in explain(failure.value)


async def test_backup_and_restore_through_a_bucket(paths, config, slotbook):
    w = await World(paths).open()
    there, back = (config.url, "--endpoint", config.endpoint), elsewhere(paths)
    slotbook("ledger", "backup", *there, "--state-dir", paths.state)
    booking = await w.book(at=60)
    assert "Copied 1 records" in slotbook("ledger", "backup", *there, "--state-dir", paths.state)
    slotbook("ledger", "restore", *there, "--state-dir", back.state)
    assert "1 tenants, 1 bookings" in slotbook("ledger", "verify", "--state-dir", back.state)
    assert (await (await World(back).open()).view(booking)).state == "scheduled"

    (back.ledger / name_of(1)).unlink()
    (back.ledger / name_of(2)).write_text("what\never\n")
    assert "Copied 2 records" in slotbook("ledger", "restore", *there, "--state-dir", back.state)
    slotbook("ledger", "verify", "--state-dir", back.state)
    await World(other := elsewhere(paths, "other")).open()
    assert "holds another ledger" in slotbook("ledger", "backup", *there, "--state-dir", other.state, ok=False)


async def test_a_damaged_record_is_not_copied_into_a_backup(paths, slotbook, tmp_path):
    await World(paths).open()
    (paths.ledger / name_of(2)).write_text("what\never\n")
    assert "Record 2" in slotbook("ledger", "backup", tmp_path / "copy", "--state-dir", paths.state, ok=False)
    assert [file.name for file in (tmp_path / "copy").iterdir()] == [name_of(1)]
    slotbook("ledger", "restore", paths.ledger, "--state-dir", elsewhere(paths).state, ok=False)
    assert not elsewhere(paths).ledger.exists()


async def test_a_ledger_moves_to_a_bucket_only_with_its_records(paths, config, slotbook, tmp_path):
    await World(paths).open()
    (file := tmp_path / "slotbook.yaml").write_text(f"ledger: {config.model_dump_json()}")
    with pytest.raises(SlotbookError, match="slotbook ledger restore"):
        location.require_no_loss(paths, config)
    slotbook("ledger", "restore", paths.ledger, "--state-dir", paths.state, "--config", file)
    await (await World(paths, ledger=config).open()).book(at=60)

    with pytest.raises(SlotbookError, match="lacks its records"):  # the folder is out of date now
        location.require_no_loss(paths, LedgerConfig())
    shutil.rmtree(paths.ledger)
    assert "1 bookings" in slotbook("ledger", "verify", "--state-dir", paths.state)


async def test_verify_finds_a_checkpoint_that_was_altered(paths, slotbook):
    w = await World(paths).open()
    await w.services.tenants.create(AS_OPERATOR, "paid", 777)
    with w.ledger.plane.reader.projection.db as db:
        db.execute("UPDATE books SET row = CAST(replace(row, '777', '999') AS BLOB)")
    assert "is damaged. The next start makes it again" in slotbook("ledger", "verify", "--state-dir", paths.state)
    with db:
        db.create_function("checksum", 1, zlib.crc32)
        db.execute("UPDATE books SET crc32 = checksum(row)")
    assert "checkpoint differs from it in accounts" in slotbook(
        "ledger", "verify", "--state-dir", paths.state, ok=False
    )


def test_compaction_works_in_a_bucket(paths, config, slotbook, tmp_path, monkeypatch):
    monkeypatch.setattr("cluster.ledger.segments.SIZE", 5)
    store = Bucket(config)
    stale = fill(store, None, 2)
    compact(reader := fill(store, paths.projection, 11), SUM)
    assert sorted(number for number, _ in store.stamps()) == [1, 3, 11, 12, 13]
    assert replayed(store) == totals(Reader(store, Projection(SCHEMA))) == totals(reader)
    with pytest.raises(AnotherWriter):
        stale.log.append([])
    slotbook("ledger", "restore", config.url, "--endpoint", config.endpoint, "--state-dir", tmp_path / "restored")
    restored = Reader(Folder(tmp_path / "restored/ledger"), Projection(SCHEMA), load="state")
    assert (restored.projection.is_deferred, restored.state.differences(reader.state)) == (True, [])
