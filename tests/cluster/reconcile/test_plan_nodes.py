"""The plan, upkeep and offers across several nodes. A device's id begins with its node's name."""

from dataclasses import replace

import pytest

from cluster.booking.bookable_devices import BookableDevices
from cluster.booking.offers import OfferCatalog
from cluster.config.schema import Config
from cluster.control.plane.routes import RouteBuilder
from cluster.control.registry import SCHEMA
from cluster.protocol.actual_state import SILENT_FOR_S
from cluster.protocol.engines import DeviceStatus
from cluster.protocol.models import CacheStatus, cache_key
from cluster.protocol.reconcile import ReconcileStatus, ReplicaLoad
from cluster.reconcile.housekeeping import housekeeping_steps
from cluster.reconcile.plan import plan
from cluster.reconcile.steps import Retain
from tests.support.builders import NOW, actual_state, after, booking, engine, gpu, model, target_state

X1, X2, Y1, Y2, Z1 = (gpu(name, node=name[0]) for name in ("x1", "x2", "y1", "y2", "z1"))
M, TWICE = model(gib=20), model(gib=20, min_replicas=2)
COLD, OTHER = (model(name, gib=20, min_replicas=0) for name in ("cold", "other"))

ABSENT = {"inspected": True}
FETCHED, FETCHING = ABSENT | {"fetched": True}, ABSENT | {"fetching": True}
UNREADABLE = {"error": "No network.", "failed_at": NOW}
FULL = ABSENT | {"error": "The disk is full.", "failed_at": NOW}


def seen(devices, engines=(), models=(M, COLD, OTHER), **nodes):
    """Each node that is named says the same of every model."""
    caches = {node: {cache_key(m): CacheStatus(m, **status) for m in models} for node, status in nodes.items()}
    return replace(actual_state(devices, engines), caches=caches)


def steps(wanted, looked, now=NOW):
    return [str(step) for step in plan(wanted, looked, now).steps]


def silent(looked, device, for_s):
    statuses = (replace(s, state="unreachable") if s.device == device else s for s in looked.devices)
    return replace(looked, devices=tuple(statuses), silent_s={device.id: for_s})


@pytest.mark.parametrize(
    ("x", "y", "expected"),
    [
        (ABSENT, FETCHED, ["start m@y1"]),
        (FETCHING, FETCHED, ["start m@y1"]),
        (ABSENT, FETCHING, ["fetch m to y"]),
        (ABSENT, ABSENT, ["fetch m to x"]),
        (FULL, ABSENT, ["fetch m to y"]),
        (FULL | {"fetching": True}, FETCHING, ["fetch m to y"]),
        ({}, {}, ["inspect m on x", "inspect m on y"]),
        (UNREADABLE, {}, ["inspect m on x", "inspect m on y"]),
        (UNREADABLE, FETCHED, ["inspect m on x", "start m@y1"]),
        ({}, ABSENT, ["inspect m on x", "fetch m to y"]),
    ],
)
def test_an_engine_goes_where_its_weights_are_nearest_and_one_nodes_failure_is_no_problem(x, y, expected):
    decided = plan(target_state(M), seen([X1, Y1], x=x, y=y), NOW)
    assert (list(map(str, decided.steps)), decided.status.models, decided.status.settled) == (expected, {}, False)


@pytest.mark.parametrize("failure", [FULL, UNREADABLE])
def test_files_that_fail_on_every_node_are_a_problem(failure):
    status = plan(target_state(M), seen([X1, Y1], x=failure, y=failure), NOW).status
    assert (status.models["m"].detail, status.settled, status.lacking) == (failure["error"], True, {})


def test_nodes_that_failed_take_turns_one_at_a_time():
    again = FULL | {"failed_at": after(seconds=50)}
    assert steps(target_state(M), seen([X1, Y1], x=again, y=FULL), after(seconds=59)) == ["fetch m to x"]
    assert steps(target_state(M), seen([X1, Y1], x=again, y=FULL), after(seconds=60)) == ["fetch m to y"]
    assert steps(target_state(M), seen([X1, Y1], x=FULL, y=FULL | {"fetching": True}), after(hours=1)) == [
        "fetch m to y"
    ]


def test_a_request_waits_for_a_busy_node_rather_than_fail_with_a_broken_one():
    wanted, looked = (
        target_state(COLD, OTHER, waiting_s={"cold": 9}),
        seen([X1, Y1], [engine(OTHER, Y1)], x=FULL, y=FETCHED),
    )
    assert plan(wanted, looked, NOW).status.models == {}
    assert steps(replace(wanted, loads={"other@y1": ReplicaLoad(1, idle_s=9)}), looked) == ["drain other@y1"]


def test_an_empty_node_is_used_before_an_engine_gives_way():
    wanted = target_state(COLD, OTHER, waiting_s={"cold": 1}, loads={"other@x1": ReplicaLoad(1, idle_s=60)})
    assert steps(wanted, seen([X1, Y1], [engine(OTHER, X1)], x=FETCHED, y=ABSENT)) == ["fetch cold to y"]


def test_the_choice_of_a_node_holds_while_it_fetches_and_while_it_clears():
    third = model("third", gib=20, min_replicas=0)
    loads = {"other@x1": ReplicaLoad(1, idle_s=10), "third@y1": ReplicaLoad(1, idle_s=99)}
    wanted, models = target_state(COLD, OTHER, third, waiting_s={"cold": 1}, loads=loads), (COLD, OTHER, third)
    engines = [engine(OTHER, X1), engine(third, Y1)]
    assert steps(wanted, seen([X1, Y1], engines, models, x=FETCHING, y=ABSENT)) == ["fetch cold to x"]
    assert steps(wanted, seen([X1, Y1], [engine(OTHER, X1, state="draining")], models, x=FETCHED, y=ABSENT)) == []


def test_replicas_spread_over_nodes_only_where_that_needs_no_download():
    devices, wanted = [X1, X2, Y1, Y2], target_state(TWICE)
    assert steps(wanted, seen(devices, x=FETCHED, y=FETCHED)) == ["start m@x1", "start m@y1"]
    assert steps(wanted, seen(devices, [engine(TWICE, X1)], x=FETCHED, y=FETCHED)) == ["start m@y1"]
    assert steps(wanted, seen(devices, x=ABSENT, y=FETCHED)) == ["start m@y1", "start m@y2"]
    assert steps(wanted, seen(devices, x=ABSENT, y=ABSENT)) == ["fetch m to x"]
    assert steps(wanted, seen([X1, Y1], x=ABSENT, y=ABSENT)) == ["fetch m to x", "fetch m to y"]


def test_an_engine_that_failed_is_tried_again_on_another_node():
    looked = seen([X1, X2, Y1], [engine(M, X1, state="failed")], x=FETCHED, y=FETCHED)
    assert steps(target_state(M), looked, after(seconds=60)) == ["stop m@x1", "start m@y1"]


def test_a_set_of_gpus_is_of_one_node_and_one_type_that_is_large_enough():
    pair, small = model(gib=20, gpus=2), [gpu(name, "z", type="Small", gib=8) for name in ("z1", "z2")]
    mixed = [*small, X1, gpu("x2", "x", type="Other"), Y1]
    caches = {"models": [pair], "x": FETCHED, "y": ABSENT, "z": FETCHED}
    assert plan(target_state(pair), seen(mixed, **caches), NOW).status.lacking == {"m": 0}
    assert steps(target_state(pair), seen([*mixed, Y2], **caches)) == ["fetch m to y"]


def test_the_cpu_of_a_node_without_gpus_is_the_last_resort():
    cpu = gpu("z-cpu", "z", kind="cpu", type="CPU", gib=256)
    assert steps(target_state(M), seen([cpu, X1], x=ABSENT, z=FETCHED)) == ["fetch m to x"]
    assert steps(target_state(M), seen([cpu, X1], z=FETCHED)) == ["inspect m on x"]
    assert steps(target_state(M), seen([cpu], z=FETCHED)) == ["start m@z-cpu"]


def test_a_node_that_joins_is_inspected_and_then_takes_what_had_no_capacity():
    engines = [engine(TWICE, X1)]
    assert steps(target_state(TWICE), seen([X1, Y1], engines, x=FETCHED)) == ["inspect m on y"]
    assert steps(target_state(TWICE), seen([X1, Y1], engines, x=FETCHED, y=FETCHED)) == ["start m@y1"]


def test_nothing_is_asked_of_the_cache_of_a_lost_node():
    wanted = target_state(M, upcoming=frozenset([("m", "x1")]))
    assert steps(wanted, seen([DeviceStatus(X1, "lost"), Y1], y=FETCHED)) == ["start m@y1"]


def test_a_booking_waits_for_its_own_nodes_files():
    wanted = target_state(COLD, bookings=[booking(COLD, Y1)])
    assert steps(wanted, seen([X1, Y1], x=FETCHED)) == ["inspect cold on y"]
    assert steps(wanted, seen([X1, Y1], x=FETCHED, y=ABSENT)) == ["fetch cold to y"]
    assert plan(wanted, seen([X1, Y1], x=FULL, y=FETCHED), NOW).status.bookings == {}


@pytest.mark.parametrize("for_s", [0, SILENT_FOR_S])
def test_a_silent_owner_delays_problems_and_readiness_only_for_a_while(for_s):
    huge = model("huge", gib=99)
    looked = silent(seen([X1, Y1], [engine(M, Y1)], [M, huge], x=FETCHED, y=FETCHED), X1, for_s)
    status = plan(target_state(M, huge), looked, NOW).status
    assert ("huge" in status.models, status.settled) == (for_s > 0, for_s > 0)


@pytest.mark.parametrize(
    ("for_s", "load", "expected"),
    [
        (0, None, []),
        (SILENT_FOR_S, ReplicaLoad(1), []),
        (SILENT_FOR_S, ReplicaLoad(1, down=True), ["start m@y1"]),
        (SILENT_FOR_S, None, ["start m@y1"]),
    ],
)
def test_the_engine_of_a_silent_owner_is_replaced_unless_a_gateway_vouches_for_it(for_s, load, expected):
    looked = silent(seen([X1, Y1], [engine(M, X1)], x=FETCHED, y=FETCHED), X1, for_s)
    assert steps(target_state(M, loads={"m@x1": load} if load else {}), looked) == expected


def test_a_node_keeps_only_the_weights_that_it_needs():
    def kept(wanted, engines):
        retained = housekeeping_steps(wanted, seen([X1, Y1, Z1], engines, x=FETCHED, y=FETCHED, z=FETCHED))
        return {s.node: {key.split()[0] for key in s.in_use} for s in retained if isinstance(s, Retain)}

    wanted = target_state(M, COLD, OTHER, upcoming=frozenset([("cold", "y1")]))
    assert kept(wanted, [engine(M, X1)]) == {"x": {"m"}, "y": {"cold"}}
    assert kept(wanted, []) == {"x": {"m"}, "y": {"m", "cold"}, "z": {"m"}}


def offers(looked, **prices):
    config = Config(prices={"gpu_hour": prices})
    return OfferCatalog(config, {"m": M}, BookableDevices(looked), {}, [], {}, 10).offers("m", seats=False)


def test_an_offer_says_which_nodes_have_the_weights_and_which_failed():
    (offer,) = offers(seen([X1, X2, Y1, Z1], x=FETCHED, y=FULL, z=ABSENT))
    assert (offer.nodes, offer.with_weights, offer.failing) == ((("x1", "x2"), ("y1",), ("z1",)), {"x1", "x2"}, {"y1"})


def test_types_are_offered_cheapest_first_where_the_model_fits_and_cpus_last():
    head = gpu("z-cpu", "z", kind="cpu", type="CPU")
    beside_gpus = replace(head, id="x-cpu", node="x", bookable=False)
    gpus = [gpu("x1", "x", type="Dear"), gpu("y1", "y", type="Cheap"), gpu("y2", "y", type="Small", gib=8)]
    found = offers(seen([beside_gpus, head, *gpus], x=FETCHED), Dear=4, Cheap=2, Small=1)
    assert [offer.nodes for offer in found] == [(("y1",),), (("x1",),), (("z-cpu",),)]


def test_a_route_lists_its_oldest_engine_first_since_light_loads_go_there():
    looked = seen([X1, Y1], [engine(TWICE, X1, created_at=after(minutes=1)), engine(TWICE, Y1)])
    routes = RouteBuilder().routes(
        target_state(TWICE), looked, ReconcileStatus(), SCHEMA.new_state(), Config().gateway, NOW
    )
    assert [replica.id for replica in routes["m"].replicas] == ["m@y1", "m@x1"]
