import pytest

from cluster.common.errors import Conflict
from cluster.ledger.decisions import catalog
from cluster.ledger.records import Change
from cluster.ledger.state import LedgerState
from tests.support.builders import NOW, booking, gpu, model

FILE = [model("filed", min_replicas=2)]


def commit(state, events):
    stored = Change(at=NOW, actor="operator", events=tuple(events)).model_dump_json()
    state.apply(Change.model_validate_json(stored))


def test_an_added_model_comes_back_from_the_log_as_it_was_given():
    added = model("added", prices={"input_mtok": "0.000000001"}, idle_timeout="1.5s", engine_env={"A": 1})
    commit(state := LedgerState(), catalog.add(FILE, state, added, replace=False))
    found = catalog.read_catalog(FILE, state).models["added"]
    assert (found, "context" in found.model_fields_set) == (added, False)
    with pytest.raises(Conflict, match="exists"):
        catalog.add(FILE, state, added, replace=False)


def test_load_and_unload_move_the_minimum():
    commit(state := LedgerState(), catalog.set_loaded(FILE, state, "filed", NOW, loaded=False))
    unloaded = catalog.read_catalog(FILE, state)
    assert (unloaded.models["filed"].min_replicas, unloaded.unloaded_at) == (0, {"filed": NOW})
    commit(state, catalog.set_loaded(FILE, state, "filed", NOW, loaded=True))
    assert catalog.read_catalog(FILE, state) == catalog.Catalog({"filed": FILE[0]})


def test_a_command_holds_until_the_file_says_something_new():
    commit(state := LedgerState(), catalog.remove(FILE, state, "filed"))
    assert catalog.read_catalog(FILE, state).models == {}
    assert list(catalog.read_catalog([model("filed", slots=9)], state).models) == ["filed"]


def test_a_booked_model_stays():
    state = LedgerState()
    state.live.put("bk-a", booking(FILE[0], gpu("a")))
    with pytest.raises(Conflict, match="Cancel that first"):
        catalog.remove(FILE, state, "filed")
    with pytest.raises(Conflict, match="Cancel that first"):
        catalog.set_loaded(FILE, state, "filed", NOW, loaded=False)
