"""Damage to what was acknowledged stops the start, and `ledger repair` goes on from what is whole."""

import shutil

import pytest

from cluster.cli.ledger_work import open_for_serving
from cluster.config.schema import Config, LedgerConfig
from cluster.control.common.accounts import account_nanos
from cluster.control.members.terms import MemberTerms
from cluster.control.registry import SCHEMA
from cluster.control.tenants import CreditAdded
from cluster.ledger import location
from cluster.ledger.log import DamagedLog, Log
from cluster.ledger.records import Change
from cluster.ledger.stores import Folder, name_of, open_store
from cluster.protocol.callers import OPERATOR, ChangeContext, sha256
from tests.support.builders import NOW, run
from tests.support.locations import FIXTURES
from tests.support.world import AS_OPERATOR, World

CREDIT = 500 * 10**9
HARMS = {
    "truncated": lambda content: content[:-30],
    "emptied": lambda content: b"",
    "deleted": lambda content: None,
    "altered": lambda content: content.replace(b"500000", b"900000"),
}


class Installation:
    """Its last record is a credit of 500."""

    def __init__(self, paths, config, slotbook):
        self.paths, self.config, self._slotbook = paths, config, slotbook
        self.store = open_store(config, paths.ledger)

    async def set_up(self):
        self.world = await self.start()
        await self.world.services.tenants.create(AS_OPERATOR, "paid", 1000)
        await self.credit()
        self.last = location.length(self.store)
        return self

    async def start(self):
        open_for_serving(Config(ledger=self.config), self.paths)
        self.world = await World(self.paths, ledger=self.config).open()
        return self.world

    async def credit(self):
        await self.world.services.tenants.add_credit(ChangeContext(OPERATOR, "idempotency", "request"), "paid", CREDIT)

    async def balance(self):
        return account_nanos((await self.start()).state, "paid", "available")

    def damage(self, number, harm):
        content = harm(self.store.read(name_of(number)))
        self.store.delete(name_of(number))
        if content is not None:
            self.store.create(name_of(number), content)
        return content

    def ledger(self, *arguments, ok=True):
        return self._slotbook("ledger", *arguments, "--state-dir", self.paths.state, ok=ok)

    def kept(self):
        return [self.store.read(name) for name in self.store.sizes() if name.endswith(".damaged")]


@pytest.fixture
def in_folder(paths, slotbook):
    return Installation(paths, LedgerConfig(), slotbook).set_up


@pytest.fixture(params=["folder", "bucket"])
def place(request):
    return request.getfixturevalue("config") if request.param == "bucket" else LedgerConfig()


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("has_projection", [True, False])
async def test_a_damaged_last_record_stops_the_start_until_it_is_repaired(paths, slotbook, place, has_projection, harm):
    it = await Installation(paths, place, slotbook).set_up()
    damaged = it.damage(it.last, HARMS[harm])
    if not has_projection:
        shutil.rmtree(paths.projection)
    assert f"Record {it.last} of the ledger" in it.ledger("verify", ok=False)
    assert "Nothing was changed" in it.ledger("repair", "--dry-run")
    for _ in range(2):
        with pytest.raises(DamagedLog, match=f"Record {it.last} of the ledger.*ledger repair"):
            await it.start()

    said = it.ledger("repair")
    assert ("credit added (tenant paid, amount 500" in said, f"Lost: record {it.last}," in said) == (
        has_projection,
        not has_projection,
    )
    assert it.kept() == ([] if damaged is None else [damaged])
    assert await it.balance() == 1000 + CREDIT * has_projection
    await it.credit()  # Its retry counts only if the first was lost.
    assert await it.balance() == 1000 + CREDIT
    assert "is whole" in it.ledger("verify")
    assert "nothing to repair" in it.ledger("repair")


async def test_an_old_record_in_a_bucket_is_checked_again_once_it_has_changed(paths, config, slotbook, monkeypatch):
    monkeypatch.setattr("cluster.ledger.reader._BLOCK", 2)
    it = await Installation(paths, config, slotbook).set_up()
    await it.start()
    it.damage(1, lambda content: content.replace(b"ledger", b"LEDGER"))
    with pytest.raises(DamagedLog, match="Record 1 of the ledger"):
        await it.start()


@pytest.mark.parametrize("harm", [lambda content: content[:-1], lambda content: bytes(89) + content[89:]])
async def test_a_record_whose_body_is_whole_is_put_back_as_it_was(in_folder, paths, harm):
    it = await in_folder()
    whole = it.store.read(name_of(it.last))
    it.damage(it.last, harm)
    shutil.rmtree(paths.projection)
    assert "recovered in full" in it.ledger("repair")
    assert it.store.read(name_of(it.last)) == whole


async def test_the_whole_changes_of_a_record_that_was_cut_short_are_recovered(in_folder, paths):
    it = await in_folder()
    list((log := Log(it.store, SCHEMA)).replay())
    log.append([Change(at=NOW, actor="operator", events=(CreditAdded(tenant="paid", nanos=n),)) for n in (7, 5000)])
    it.damage(it.last + 1, lambda content: content[: content.rindex(b"5000") + 2])
    assert "Lost: record" in it.ledger("repair")
    assert await it.balance() == 1000 + CREDIT + 7


async def test_a_repair_leaves_later_records_alone_and_says_what_usage_is_lost(in_folder, tmp_path):
    it = await in_folder()
    for nanos in (2 * 10**9, 10**9):
        await it.world.ship(run("paid", nanos=nanos))
    later = it.store.read(name_of(it.last + 2))
    for number in (it.last, it.last + 1):
        it.damage(number, HARMS["emptied"])
    assert "Lost: usage of paid that had been charged 2.00" in it.ledger("repair")
    assert (it.store.read(name_of(it.last + 2)), await it.balance()) == (later, 1000 + CREDIT - 10**9)
    it.ledger("backup", tmp_path / "copy")
    assert "2 records that were damaged" in it.ledger("verify")


async def test_a_lost_tenant_is_made_again_so_that_its_later_credit_stands(in_folder, paths):
    it = await in_folder()
    it.damage(it.last - 1, HARMS["deleted"])
    shutil.rmtree(paths.projection)
    assert "tenant created (tenant paid, prepaid)" in it.ledger("repair")
    assert await it.balance() == CREDIT


async def test_a_ledger_that_is_older_than_its_projection_does_not_start_as_if_it_were_whole(in_folder, tmp_path):
    it = await in_folder()
    it.ledger("backup", tmp_path / "copy")
    await it.world.ship(run("paid", nanos=0))
    await it.world.services.tenants.add_credit(AS_OPERATOR, "paid", 5)
    shutil.rmtree(it.paths.ledger)
    with pytest.raises(DamagedLog, match="is missing"):
        await it.start()
    assert "ledger repair" in it.ledger("restore", tmp_path / "copy")
    it.ledger("repair")
    assert await it.balance() == 1000 + CREDIT + 5


async def test_a_backup_puts_a_deleted_last_record_back_and_none_is_made_without_it(in_folder, paths, tmp_path):
    it = await in_folder()
    it.ledger("backup", tmp_path / "copy")
    it.damage(it.last, HARMS["deleted"])
    assert "is missing" in it.ledger("backup", tmp_path / "other", ok=False)
    it.ledger("restore", tmp_path / "copy")
    assert await it.balance() == 1000 + CREDIT


@pytest.mark.parametrize("fixture", ["ledger-format-1-calendar", "ledger-format-1-sign-ins"])
async def test_whichever_record_is_lost_the_repaired_ledger_serves(paths, slotbook, fixture):
    for number in range(1, location.length(Folder(FIXTURES / fixture))):
        shutil.rmtree(paths.state)
        shutil.copytree(FIXTURES / fixture, paths.ledger)
        assert "nothing to repair" in slotbook("ledger", "repair", "--state-dir", paths.state)
        (paths.ledger / name_of(number)).unlink()
        assert f"Lost: record {number}," in slotbook("ledger", "repair", "--state-dir", paths.state)
        w = await World(paths).open()
        await w.services.tenants.create(AS_OPERATOR, "new", 5)
        assert account_nanos(w.state, "new", "available") == 5


async def test_a_damaged_journal_shows_in_doctor_and_verify_until_it_is_moved_away(
    in_folder, paths, slotbook, monkeypatch
):
    monkeypatch.setattr("cluster.models.hub.get_token", lambda: None)
    it = await in_folder()
    (folder := paths.state / "nodes/one/journals").mkdir(parents=True)
    for name in ("journal_1.jsonl", "journal_1.damaged"):
        (folder / name).write_text("what\never\n")
        assert "journal_1.* is damaged" in it.ledger("verify", ok=False)
        (paths.state / "c.yaml").write_text("models: []")
        doctor = slotbook("doctor", "--state-dir", paths.state, "--config", paths.state / "c.yaml", ok=False)
        assert "failed usage journals" in doctor
        (folder / name).unlink()
    it.ledger("verify")


async def test_a_damaged_checkpoint_keeps_its_copies_until_the_log_is_seen_to_be_whole(in_folder):
    it = await in_folder()
    await it.world.services.tenants.add_credit(AS_OPERATOR, "paid", 5)
    with (db := it.world.ledger.plane.reader.projection.db):
        db.execute("UPDATE books SET crc32 = 0")
    it.damage(it.last, HARMS["emptied"])
    with pytest.raises(DamagedLog):
        await it.start()
    it.ledger("repair")
    assert await it.balance() == 1000 + CREDIT + 5


@pytest.mark.parametrize("ending", [b"\r\n", b"\n\n", b" \n"])
async def test_an_amount_that_an_editor_altered_is_not_credited_beside_its_copy(in_folder, ending):
    it = await in_folder()
    it.damage(it.last, lambda content: HARMS["altered"](content)[:-1] + ending)
    it.ledger("repair")
    assert await it.balance() == 1000 + CREDIT


async def test_a_record_whose_copy_is_damaged_too_is_reported_as_lost(in_folder):
    it = await in_folder()
    with (db := it.world.ledger.plane.reader.projection.db):
        db.execute("UPDATE copies SET changes = 'x'")
    it.damage(it.last, HARMS["emptied"])
    assert f"Lost: record {it.last}," in it.ledger("repair")
    assert await it.balance() == 1000


async def test_a_member_stays_removed_if_the_record_that_took_them_back_is_lost(in_folder):
    it = await in_folder()
    members, terms = it.world.services.members, MemberTerms("student001", {})
    await members.add(AS_OPERATOR, "paid", terms)
    await members.remove(AS_OPERATOR, "paid", terms.member)
    await members.add(AS_OPERATOR, "paid", terms)
    taken_back = location.length(it.store)
    later = await it.world.services.keys.create(AS_OPERATOR, "paid", None, member=terms.member)
    it.damage(taken_back, HARMS["emptied"])
    shutil.rmtree(it.paths.projection)
    it.ledger("repair")
    assert "is whole" in it.ledger("verify")
    assert sha256(later.key) not in (await it.start()).ledger.plane.snapshot.callers
