import pytest

from cluster.common.errors import Conflict
from cluster.control.bookings.records import LIVE_BOOKINGS
from cluster.control.models.catalog import Catalog
from cluster.control.registry import SCHEMA
from cluster.ledger.records import Change
from tests.support.builders import NOW, booking, gpu, model

FILE = [model("filed", min_replicas=2)]


def commit(state, events):
    stored = Change(at=NOW, actor="operator", events=tuple(events)).model_dump_json()
    state.apply(SCHEMA.change.model_validate_json(stored))


def test_an_added_model_comes_back_from_the_log_as_it_was_given():
    added = model("added", prices={"input_mtok": "0.000000001"}, idle_timeout="1.5s", engine_env={"A": 1})
    commit(state := SCHEMA.new_state(), Catalog(FILE, state).add(added, replace=False))
    found = Catalog(FILE, state).models["added"]
    assert (found, "context" in found.model_fields_set) == (added, False)
    with pytest.raises(Conflict, match="exists"):
        Catalog(FILE, state).add(added, replace=False)


def test_load_and_unload_move_the_minimum():
    commit(state := SCHEMA.new_state(), Catalog(FILE, state).set_loaded("filed", NOW, loaded=False))
    unloaded = Catalog(FILE, state)
    assert (unloaded.models["filed"].min_replicas, unloaded.unloaded_at) == (0, {"filed": NOW})
    commit(state, Catalog(FILE, state).set_loaded("filed", NOW, loaded=True))
    assert ((loaded := Catalog(FILE, state)).models, loaded.unloaded_at) == ({"filed": FILE[0]}, {})


def test_a_command_holds_until_the_file_says_something_new():
    commit(state := SCHEMA.new_state(), Catalog(FILE, state).remove("filed"))
    assert Catalog(FILE, state).models == {}
    assert list(Catalog([model("filed", slots=9)], state).models) == ["filed"]


def test_a_booked_model_stays():
    state = SCHEMA.new_state()
    state[LIVE_BOOKINGS].put("bk-a", booking(FILE[0], gpu("a")))
    with pytest.raises(Conflict, match="Cancel that first"):
        Catalog(FILE, state).remove("filed")
    with pytest.raises(Conflict, match="Cancel that first"):
        Catalog(FILE, state).set_loaded("filed", NOW, loaded=False)
