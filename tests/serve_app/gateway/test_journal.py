import pytest

from cluster.control.registry import SCHEMA
from cluster.control.tenants import TenantCreated
from cluster.control.usage import record_usage
from cluster.ledger import journal_file
from cluster.protocol.callers import QuotaKey
from cluster.protocol.records import TermsRecord, UsageShipped
from serve_app.gateway import journal as journal_module
from serve_app.gateway.journal import Journal, encode_line
from tests.support.builders import NOW, run
from tests.support.locations import FIXTURES

BALANCE = QuotaKey("balance", "acme")
RUNS = [run(id=f"run-{n}", nanos=100 + n) for n in range(6)]


def test_a_dead_gateways_journal_is_taken_over(tmp_path):
    living = Journal(tmp_path)
    assert living.reserve(2, booked=False)
    living.append(dict(run(nanos=1)))
    living.append(dict(run(nanos=2)))
    assert Journal(tmp_path).next_batch() is None

    expected = living.next_batch()
    del living
    heir = Journal(tmp_path)
    assert (heir.next_batch(), heir.is_replayed, heir.charges()[BALANCE]) == (expected, False, 3)
    heir.acknowledge(expected)
    assert (heir.is_replayed, heir.faults(), list(tmp_path.iterdir())) == (True, (), [])


def test_a_flood_of_refusals_is_one_line_for_each_reason(tmp_path):
    journal = Journal(tmp_path)
    for number in range(1000):
        why = {"overflow": "streams"} if number % 4 else {"miss": "failed"}
        terms = TermsRecord(booking="b", prompt_tokens=number, **why)
        journal.tally(run(nanos=0, replica="", terms=terms, missed_ms=2 * ("miss" in why)))
    assert journal.unshipped == 2
    lines = {(one.requests, one.missed_ms, one.terms.prompt_tokens) for one in journal.next_batch().runs}
    assert lines == {(250, 500, 996), (750, 0, 999)}


@pytest.mark.parametrize("microsecond", [0, 120_000])
def test_a_line_is_what_its_record_would_write_of_itself(microsecond):
    terms = TermsRecord(booking="b", miss="rate", first_token_ms=0)
    optional = {"terms": terms, "tags": ("é",), "tokens_per_s": 2.5, "cost_nanos": {"p": 0}, "estimated": True}
    for one in (run(nanos=0), run(at=NOW.replace(microsecond=microsecond), user='a "b"', **optional)):
        line = encode_line(0, dict(one))
        assert line.startswith(one.model_dump_json(exclude_defaults=True).encode()[:-1] + b',"position":0,')
        assert journal_file.decode(line) == ({0: one}, False)


def lines_of_the_first_release():
    return [one.model_dump_json(exclude_defaults=True).encode() + b"\n" for one in RUNS]


def lines_of_today():
    return [encode_line(position, dict(one)) for position, one in enumerate(RUNS)]


def billed_from(folder, already):
    """The numbers of the runs that a new gateway has billed, when the ledger had the first few already."""
    state, journal, billed = SCHEMA.new_state(), Journal(folder), []
    first = UsageShipped(journal="j", first=0, runs=tuple(RUNS[:already]))
    state.follow([TenantCreated(tenant="acme", prepaid=False), first], NOW, "test")
    while batch := journal.next_batch():
        for event in state.follow(record_usage(state, batch), NOW, "test"):
            billed += map(RUNS.index, event.runs)
        journal.acknowledge(batch)
    return billed, journal


HARMS = {
    "overwritten": (lambda line: b"\0" * (len(line) - 1) + b"\n", {2}),
    "overwritten with its newline": (lambda line: b"\xff" * len(line), {2}),
    "cut short": (lambda line: line[:40], {2}),
    "split in two": (lambda line: line[:60] + b"\n" + line[61:], {2}),
    "joined to the next": (lambda line: line[:-1] + b"?", set()),
    "after a stray line": (lambda line: b"stray\n" + line, set()),
}
ONLY_SEEN_BY_CHECKSUM_OR_POSITION = {
    "altered": (lambda line: line.replace(b'"nanos":102', b'"nanos":902'), {2}),
    "deleted": (lambda line: b"", {2}),
    "repeated": (lambda line: line * 2, set()),
}


@pytest.mark.parametrize("already", [0, 2, 4, 6])
@pytest.mark.parametrize(
    ("written", "harm"),
    [(lines_of_the_first_release, name) for name in HARMS]
    + [(lines_of_today, name) for name in HARMS | ONLY_SEEN_BY_CHECKSUM_OR_POSITION],
)
def test_every_whole_line_of_a_damaged_journal_is_billed_once_and_its_bytes_are_kept(tmp_path, written, harm, already):
    lines, (damage, lost) = written(), (HARMS | ONLY_SEEN_BY_CHECKSUM_OR_POSITION)[harm]
    (tmp_path / "j.jsonl").write_bytes(content := b"".join([*lines[:2], damage(lines[2]), *lines[3:]]))
    billed, journal = billed_from(tmp_path, already)
    assert billed == [number for number in range(already, 6) if number not in lost]
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"j.damaged": content}
    assert journal.faults() == Journal(tmp_path).faults() == (journal_file.damage_message(tmp_path / "j"),)
    (tmp_path / "j.damaged").unlink()
    assert journal.faults() == ()


@pytest.mark.parametrize("fixture", ["plain.jsonl", "with-checksums.jsonl"])
@pytest.mark.parametrize(("cut", "whole"), [(0, 3), (30, 2)])
def test_a_journal_of_any_release_is_billed_to_its_last_whole_line(tmp_path, fixture, cut, whole):
    stored = (FIXTURES / "journals" / fixture).read_bytes()
    (tmp_path / "j.jsonl").write_bytes(stored[: -cut or None])
    billed, journal = billed_from(tmp_path, 0)
    assert (billed, len(journal.faults())) == (list(range(whole)), 3 - whole)


def test_a_journal_that_cannot_be_read_is_reported_and_holds_up_no_other(tmp_path):
    (tmp_path / "a.jsonl").mkdir()
    (tmp_path / "j.jsonl").write_bytes(b"".join(lines_of_today()))
    billed, journal = billed_from(tmp_path, 0)
    assert (len(billed), ["cannot be read" in fault for fault in journal.faults()]) == (6, [True])


def test_a_long_journal_goes_on_in_a_new_file(tmp_path, monkeypatch):
    monkeypatch.setattr(journal_module, "_RUNS_PER_FILE", 4)
    journal = Journal(tmp_path)
    for one in RUNS:
        assert journal.reserve(1, booked=False)
        journal.append(dict(one))
    assert sorted(len(journal_file.decode(path.read_bytes()).runs) for path in tmp_path.iterdir()) == [2, 4]


def test_later_batches_carry_their_position(tmp_path):
    journal = Journal(tmp_path)
    journal.append(dict(run()))
    batch = journal.next_batch()
    journal.append(dict(run(nanos=7)))
    journal.acknowledge(batch)
    assert (journal.next_batch().first, journal.charges()[BALANCE]) == (1, 7)


def test_usage_that_cannot_be_written_is_kept_and_stops_admission_until_it_is_booked(tmp_path):
    (tmp_path / "journals").touch()
    journal = Journal(tmp_path / "journals")
    journal.append(dict(run()))
    assert not journal.is_on_disk
    journal.acknowledge(journal.next_batch())
    assert journal.is_on_disk
