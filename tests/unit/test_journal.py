from cluster.booking.tallies import Tally
from serve_app.journal import Journal
from tests.support.builders import run

BALANCE = Tally("balance", "acme")


def test_a_dead_gateways_journal_is_taken_over_up_to_its_torn_line(tmp_path):
    living = Journal(tmp_path)
    living.append(run(nanos=1))
    living.append(run(nanos=2))
    assert Journal(tmp_path).next_batch() is None

    expected, (file,) = living.next_batch(), tmp_path.iterdir()
    del living
    file.write_bytes(file.read_bytes() + b'{"id": "torn')
    heir = Journal(tmp_path)
    assert (heir.next_batch(), heir.is_replayed, heir.charges()[BALANCE]) == (expected, False, 3)
    heir.booked(expected)
    assert (heir.is_replayed, list(tmp_path.iterdir())) == (True, [])


def test_later_batches_carry_their_position(tmp_path):
    journal = Journal(tmp_path)
    journal.append(run())
    batch = journal.next_batch()
    journal.append(run(nanos=7))
    journal.booked(batch)
    assert (journal.next_batch().first, journal.charges()[BALANCE]) == (1, 7)


def test_usage_that_cannot_be_written_is_kept_and_stops_admission_until_it_is_booked(tmp_path):
    (tmp_path / "journals").touch()
    journal = Journal(tmp_path / "journals")
    journal.append(run())
    assert not journal.is_on_disk
    journal.booked(journal.next_batch())
    assert journal.is_on_disk
