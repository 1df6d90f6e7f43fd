from dataclasses import replace

import pytest

from cluster.common.units import GIB
from cluster.protocol.actual_state import ActualState
from cluster.protocol.booking import EngineSize
from cluster.protocol.engines import DeviceStatus
from cluster.protocol.models import CacheStatus, cache_key
from cluster.protocol.reconcile import ReplicaLoad
from cluster.protocol.verification import CheckResults
from cluster.reconcile.plan import plan
from tests.support.builders import NOW, actual_state, after, booking, engine, gpu, model, target_state

A, B, C, D = map(gpu, "abcd")
M, BIG, PAIR = model("m"), model("big", gib=20), model("pair", gpus=2)


def decide(wanted, devices, engines=(), now=NOW):
    return plan(wanted, actual_state(devices, engines, wanted.models.values()), now)


def steps(*arguments, **keywords):
    return [str(step) for step in decide(*arguments, **keywords).steps]


def on_demand(name, gib=20, **keys):
    return model(name, gib, min_replicas=0, **keys)


def test_an_engine_is_told_what_was_sold_on_it():
    (start,) = decide(
        target_state(M, sold={("m", ("a",)): EngineSize(kv_tokens=9000), ("m", ("b",)): EngineSize()}), [A]
    ).steps
    assert start.spec.sold.kv_tokens == 9000


def test_a_model_is_inspected_then_fetched_then_started():
    def step_with(**status):
        decided = plan(
            target_state(M), ActualState((DeviceStatus(A),), {"node": {cache_key(M): CacheStatus(M, **status)}}), NOW
        )
        return [str(step) for step in decided.steps], decided.status.settled

    assert step_with() == (["inspect m on node"], False)
    assert step_with(inspected=True) == (["fetch m to node"], False)
    assert step_with(inspected=True, error="No network.") == (["fetch m to node"], True)
    assert step_with(inspected=True, fetched=True) == (["start m@a"], False)


@pytest.mark.parametrize(("state", "settled"), [("loading", False), ("ready", True), ("failed", True)])
def test_nothing_is_done_twice(state, settled):
    decided = decide(target_state(M), [A, B], [engine(M, A, state=state)])
    assert (decided.steps, decided.status.settled) == ((), settled)
    assert ("m" in decided.status.models) == (state == "failed")


def test_small_models_share_a_gpu_and_one_that_does_not_fit_is_told_why():
    decided = decide(target_state(BIG, M, model("huge", gib=10)), [A])
    assert [str(step) for step in decided.steps] == ["start big@a", "start m@a"]
    assert "needs 10.0 GiB, and the most room is 2.0 GiB" in str(decided.status.models["huge"])


def test_memory_that_others_use_counts_as_taken():
    assert steps(target_state(BIG), [DeviceStatus(A, foreign_bytes=5 * GIB), B]) == ["start big@b"]


def test_a_set_of_gpus_is_granted_whole_or_not_at_all():
    other = model("other", gpus=2)
    decided = decide(target_state(M, PAIR, other), [A, B, C])
    assert [step.spec.device_ids for step in decided.steps] == [("a", "b"), ("c",)]
    assert list(decided.status.models) == ["other"]
    assert steps(target_state(PAIR, other), [A, B, C, D], [engine(PAIR, A, B)]) == ["start other@c"]


def test_a_booking_outranks_min_replicas_and_waits_for_the_memory_to_be_free():
    rival = model("rival", gib=20)
    wanted = target_state(BIG, rival, bookings=[booking(rival, A, state="loading")])
    (drain,) = decide(wanted, [A], [engine(BIG, A)]).steps
    assert (str(drain), drain.by) == ("drain big@a", after(seconds=30))

    draining = [engine(BIG, A, state="draining", drain_by=drain.by)]
    busy, done = ReplicaLoad(1, running=1, closed=True), ReplicaLoad(1, closed=True)
    assert steps(replace(wanted, loads={"big@a": busy}), [A], draining) == []
    assert steps(replace(wanted, loads={"big@a": ReplicaLoad(1)}), [A], draining) == []  # the gateway has not heard yet
    assert steps(replace(wanted, loads={"big@a": done}), [A], draining) == ["stop big@a"]
    assert steps(replace(wanted, loads={"big@a": busy}), [A], draining, after(seconds=30)) == ["stop big@a"]

    decided = decide(wanted, [A])
    assert [str(step) for step in decided.steps] == ["start rival@a"]
    assert "is booked" in decided.status.models["big"].summary


def test_a_booked_engine_is_reused_and_spot_gets_another():
    assert steps(target_state(M, bookings=[booking(M, A)]), [A, B], [engine(M, A)]) == ["start m@b"]


@pytest.mark.parametrize("devices", [[B], [DeviceStatus(A, "lost")], [DeviceStatus(A, "restart_required")]])
def test_a_booking_whose_device_is_gone_has_a_problem(devices):
    assert (
        "out of service"
        in decide(target_state(M, bookings=[booking(M, A)]), devices).status.bookings["bk-a", ("a",)].summary
    )


def test_a_silent_owner_fails_nothing():
    decided = decide(target_state(M, bookings=[booking(M, A)]), [DeviceStatus(A, "unreachable")])
    assert (decided.steps, decided.status.bookings, decided.status.settled) == ((), {}, False)


def test_a_model_on_demand_loads_for_a_request_and_unloads_when_idle():
    cold = on_demand("cold", idle_timeout="1m")
    assert steps(target_state(cold), [A]) == []
    assert steps(target_state(cold, waiting_s={"cold": 0}), [A, B]) == ["start cold@a"]
    assert steps(target_state(cold, waiting_s={"cold": 9}), [A, B], [engine(cold, A, state="loading")]) == []
    assert steps(target_state(cold, loads={"cold@a": ReplicaLoad(1, idle_s=59)}), [A], [engine(cold, A)]) == []
    (drain,) = decide(target_state(cold, loads={"cold@a": ReplicaLoad(1, idle_s=60)}), [A], [engine(cold, A)]).steps
    assert (str(drain), drain.by) == ("drain cold@a", None)


def test_replicas_grow_with_the_queue_up_to_the_maximum_and_shrink_to_the_minimum():
    m = model(max_replicas=2)
    one, two = [engine(m, A)], [engine(m, A), engine(m, B)]
    assert steps(target_state(m, waiting_s={"m": 0.5}), [A, B, C], one, after(seconds=2)) == []
    assert steps(target_state(m, waiting_s={"m": 2}), [A, B, C], one) == []  # it has only just loaded
    assert steps(target_state(m, waiting_s={"m": 2}), [A, B, C], one, after(seconds=2)) == ["start m@b"]
    assert steps(target_state(m, waiting_s={"m": 2}), [A, B, C], two, after(seconds=2)) == []
    idle = {"m@a": ReplicaLoad(1, idle_s=400), "m@b": ReplicaLoad(1, idle_s=500)}
    assert steps(target_state(m, loads=idle), [A, B, C], two) == ["drain m@b"]


@pytest.mark.parametrize(("newer_idle_s", "expected"), [(299, []), (300, ["drain m@b"])])
def test_with_an_autoscaler_the_engine_that_came_last_goes_so_that_its_node_can(newer_idle_s, expected):
    m = model(max_replicas=2, idle_timeout="5m")
    engines = [engine(m, A), engine(m, B, created_at=after(minutes=1))]
    loads = {"m@a": ReplicaLoad(1, idle_s=900), "m@b": ReplicaLoad(1, idle_s=newer_idle_s)}
    assert steps(target_state(m, loads=loads, autoscales=True), [A, B], engines) == expected


@pytest.mark.parametrize(
    ("idle_s", "expected"),
    [((30, 60), ["drain y@b"]), ((60, 30), ["drain x@a"]), ((2, 0), [])],
    ids=["y is older", "x is older", "both were just used"],
)
def test_the_least_recently_used_model_gives_way(idle_s, expected):
    x, y, new = map(on_demand, ("x", "y", "new"))
    loads = {"x@a": ReplicaLoad(1, idle_s=idle_s[0]), "y@b": ReplicaLoad(1, idle_s=idle_s[1])}
    decided = decide(target_state(x, y, new, loads=loads, waiting_s={"new": 1}), [A, B], [engine(x, A), engine(y, B)])
    assert ([str(step) for step in decided.steps], decided.status.models) == (expected, {})


def test_one_eviction_is_enough_and_min_replicas_never_give_way():
    x, y, new = map(on_demand, ("x", "y", "new"))
    wanted = target_state(x, y, new, loads={"y@b": ReplicaLoad(1, idle_s=60)}, waiting_s={"new": 1})
    assert steps(wanted, [A, B], [engine(x, A, state="draining"), engine(y, B)]) == []

    wanted = target_state(BIG, new, loads={"big@a": ReplicaLoad(1, idle_s=999)}, waiting_s={"new": 1})
    decided = decide(wanted, [A], [engine(BIG, A)])
    assert (decided.steps, list(decided.status.models)) == ((), ["new"])


@pytest.mark.parametrize(
    ("changes", "load", "booked", "expected"),
    [
        ({"context": 1024, "prices": {"input_mtok": 1}}, ReplicaLoad(1), False, []),
        ({"context": 9000}, ReplicaLoad(1), False, ["drain m@a"]),
        ({"slots": 9}, ReplicaLoad(1), False, ["drain m@a"]),
        ({"slots": 9}, ReplicaLoad(1, running=1), False, []),
        ({"slots": 9}, ReplicaLoad(1), True, []),
    ],
)
def test_an_engine_is_restarted_only_if_it_must_be_and_is_not_in_use(changes, load, booked, expected):
    changed = model(**changes)
    wanted = target_state(changed, bookings=[booking(changed, A)] * booked, loads={"m@a": load})
    assert steps(wanted, [DeviceStatus(A, foreign_bytes=23 * GIB)], [engine(M, A)]) == expected


def test_a_failed_engine_is_tried_again_after_a_pause():
    failed = [engine(M, A, state="failed", memory_bytes=0)]
    assert steps(target_state(M), [A], failed, after(seconds=59)) == []
    assert steps(target_state(M), [A], failed, after(seconds=60))[0] == "stop m@a"


def test_an_engine_that_generates_nothing_is_restarted():
    assert steps(target_state(M, loads={"m@a": ReplicaLoad(1, 1, silent_s=301)}), [A], [engine(M, A)]) == [
        "restart m@a"
    ]
    assert steps(target_state(M, loads={"m@a": ReplicaLoad(0, 1, silent_s=301)}), [A], [engine(M, A)]) == []


def test_the_engine_that_a_booking_leaves_behind_counts_toward_max_replicas():
    assert steps(target_state(M), [A, B], [engine(M, A), engine(M, B, state="loading")]) == ["stop m@b"]


def test_an_engine_that_keeps_failing_its_model_check_is_out_of_service_and_later_loaded_afresh():
    wanted = target_state(
        M, loads={"m@a": ReplicaLoad(1, checks=CheckResults(model_check="failed", detail="Wrong.", rejected=True))}
    )
    decided = decide(wanted, [A], [engine(M, A)])
    assert (decided.steps, "keeps failing its model check" in str(decided.status.models["m"])) == ((), True)
    assert steps(wanted, [A], [engine(M, A)], after(seconds=60)) == ["drain m@a"]


@pytest.mark.parametrize(("waited_s", "refused"), [(1, False), (20, True)])
def test_a_request_is_refused_only_for_a_fetch_that_failed_after_it_came(waited_s, refused):
    cold = on_demand("cold")
    cache = {cache_key(cold): CacheStatus(cold, inspected=True, error="No room.", failed_at=NOW)}
    decided = plan(
        target_state(cold, waiting_s={"cold": waited_s}),
        ActualState((DeviceStatus(A),), {"node": cache}),
        after(seconds=10),
    )
    assert ([str(step) for step in decided.steps], "cold" in decided.status.models) == (
        ["fetch cold to node"],
        refused,
    )


def test_a_command_retries_a_failed_engine_and_a_replaced_one_serves_until_the_new_weights_are_here():
    assert (
        steps(target_state(M, changed_at={"m": after(seconds=1)}), [A], [engine(M, A, state="failed")])[0] == "stop m@a"
    )
    decided = plan(target_state(model(slots=9)), actual_state([A], [engine(M, A)]), NOW)
    assert [str(step) for step in decided.steps] == ["fetch m to node", "inspect m on node"]


def test_the_files_of_a_booking_to_come_are_fetched_and_nothing_is_started():
    cold = on_demand("cold")
    seen = ActualState((DeviceStatus(A),), {"node": {cache_key(cold): CacheStatus(cold, inspected=True)}})
    decided = plan(target_state(cold, upcoming=frozenset([("cold", "a")])), seen, NOW)
    assert [str(step) for step in decided.steps] == ["fetch cold to node"]


def test_a_model_that_finds_no_capacity_for_a_spot_engine_is_lacking():
    cold, twice = on_demand("cold"), model("big", gib=20, min_replicas=2)
    wanted = target_state(twice, cold, waiting_s={"cold": 7})
    assert decide(wanted, [A]).status.lacking == {"big": 0.0, "cold": 7}
    assert decide(wanted, []).status.lacking == {"big": 0.0, "cold": 7}
    assert decide(wanted, [A, B, C]).status.lacking == {}
