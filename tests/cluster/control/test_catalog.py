import pytest

from cluster.common.errors import Conflict
from cluster.ledger.books import Books
from cluster.ledger.decisions import catalog
from cluster.ledger.records import Change
from tests.support.builders import NOW, booking, gpu, model

FILE = [model("filed", min_replicas=2)]


def commit(books, events):
    stored = Change(at=NOW, actor="operator", events=tuple(events)).model_dump_json()
    books.apply(Change.model_validate_json(stored))


def test_an_added_model_comes_back_from_the_log_as_it_was_given():
    added = model("added", prices={"input_mtok": "0.000000001"}, idle_timeout="1.5s", engine_env={"A": 1})
    commit(books := Books(), catalog.add(FILE, books, added, replace=False))
    found = catalog.read_catalog(FILE, books).models["added"]
    assert (found, "context" in found.model_fields_set) == (added, False)
    with pytest.raises(Conflict, match="exists"):
        catalog.add(FILE, books, added, replace=False)


def test_load_and_unload_move_the_minimum():
    commit(books := Books(), catalog.set_loaded(FILE, books, "filed", NOW, loaded=False))
    unloaded = catalog.read_catalog(FILE, books)
    assert (unloaded.models["filed"].min_replicas, unloaded.unloaded_at) == (0, {"filed": NOW})
    commit(books, catalog.set_loaded(FILE, books, "filed", NOW, loaded=True))
    assert catalog.read_catalog(FILE, books) == catalog.Catalog({"filed": FILE[0]})


def test_a_command_holds_until_the_file_says_something_new():
    commit(books := Books(), catalog.remove(FILE, books, "filed"))
    assert catalog.read_catalog(FILE, books).models == {}
    assert list(catalog.read_catalog([model("filed", slots=9)], books).models) == ["filed"]


def test_a_booked_model_stays():
    books = Books()
    books.live.put("bk-a", booking(FILE[0], gpu("a")))
    with pytest.raises(Conflict, match="Cancel that first"):
        catalog.remove(FILE, books, "filed")
    with pytest.raises(Conflict, match="Cancel that first"):
        catalog.set_loaded(FILE, books, "filed", NOW, loaded=False)
