"""The registry is complete, and a feature needs nothing from the ledger but its registration."""

import importlib
import pkgutil
from typing import Literal

import pytest

import cluster.control
from cluster.common.errors import SlotbookError
from cluster.control.registry import SCHEMA
from cluster.ledger import audit_log
from cluster.ledger.log import Log
from cluster.ledger.projection import Projection
from cluster.ledger.reader import Reader
from cluster.ledger.schema import Feature, Schema
from cluster.ledger.state import STATUS, TableSpec
from cluster.ledger.stores import Folder
from cluster.ledger.writer import Writer
from cluster.protocol.records import Stored
from tests.support.builders import FakeClock
from tests.support.locations import FIXTURES
from tests.support.world import AS_OPERATOR


def names(kinds):
    return {kind.model_fields["type"].default for kind in kinds}


def test_every_event_and_table_that_the_features_define_is_registered():
    found = pkgutil.walk_packages(cluster.control.__path__, "cluster.control.")
    defined = [value for module in found for value in vars(importlib.import_module(module.name)).values()]
    events = {v for v in defined if isinstance(v, type) and issubclass(v, Stored) and "type" in v.model_fields}
    tables = {table.spec for table in SCHEMA.new_state().tables.values()}
    assert (events, len(names(events))) == (set(SCHEMA.feature_of), len(events))
    assert {value for value in defined if isinstance(value, TableSpec)} == tables - {STATUS}


def test_every_event_changes_a_table_but_for_those_that_only_tell_of_something():
    applied = set()
    for folder in FIXTURES.glob("ledger-*"):
        state = SCHEMA.new_state()
        for change in (change for record in Log(Folder(folder), SCHEMA).replay() for change in record.changes):
            for event in change.events:
                boot = state.status.boot
                state.follow([event], change.at, change.actor)
                if any(table.spec is not STATUS for table, _ in state.take_changes()) or state.status.boot != boot:
                    applied.add(event.type)
    assert names(SCHEMA.feature_of) - applied == {
        "still_serving",
        "quarantine_cleared",
        "gpu_use_measured",
        "orphan_found",
    }


def test_the_audit_log_leaves_out_only_routine_events():
    assert names(SCHEMA.feature_of) - names(SCHEMA.audited) == {
        *("usage_shipped", "request_remembered", "still_serving", "booking_advanced", "booking_checked"),
        *("fingerprint_recorded", "profile_measured", "invoice_issued", "gpu_use_measured"),
        *("renting_begun", "rental_launched"),
        *("upload_begun", "file_uploaded", "file_deleted", "files_forgotten", "batch_advanced", "batch_ended"),
    }


async def test_a_new_feature_is_stored_restored_and_audited_by_its_declaration_alone(paths):
    class NoteSet(Stored):
        type: Literal["note_set"] = "note_set"
        text: str

    def apply(state, event, at, actor):
        state[notes].put(actor, event.text)

    notes = TableSpec("notes", str, str)
    schema = Schema(Feature(NoteSet, apply, [notes], lambda event, *_: ("note", event.text)))
    reader = Reader(Folder(paths.ledger), Projection(schema, paths.projection))
    await Writer(reader, FakeClock()).commit("someone", lambda state, now: [NoteSet(text="hello")])

    ((entry,), _) = audit_log.page(reader.projection.db, schema, 10, None, None)
    assert entry.change.events == (NoteSet(text="hello"),)
    assert Projection(schema, paths.projection, read_only=True).restore()[notes] == {"someone": "hello"}
    with pytest.raises(SlotbookError, match="newer Slotbook"):
        Reader(Folder(paths.ledger), Projection(SCHEMA))


async def test_a_route_reaches_a_service_in_one_call_of_the_actor(world):
    w = await world()
    made = await w.ledger.call_fenced(None, "services.tenants.create", AS_OPERATOR, "paid", 5, weight=2)
    assert (made.balance_nanos, made.weight, await w.services.tenants.get("paid")) == (5, 2, made)
