"""Batches get the devices that nobody else wants."""

from datetime import timedelta

from cluster.protocol.reconcile import ReplicaLoad
from tests.cluster.reconcile.test_plan import A, B, C, D, decide, on_demand, steps
from tests.support.builders import after, booking, engine, gpu, target_state

NIGHT, CHAT = on_demand("night"), on_demand("chat")
LATER = after(minutes=10)


def wanted(*engines, models=(NIGHT, CHAT), idle_s=600, backlog=None, **keys):
    loads = {one.spec.id: ReplicaLoad(1, idle_s=idle_s, batch_running=4) for one in engines}
    return target_state(*models, loads=loads, batch_backlog_s={"night": 600} if backlog is None else backlog, **keys)


def test_a_batch_loads_its_model_and_doubles_its_engines_while_its_backlog_lasts():
    one, two = [engine(NIGHT, A)], [engine(NIGHT, A), engine(NIGHT, B)]
    assert steps(wanted(backlog={"night": 0}), [A, B]) == ["start night@a"]
    assert steps(wanted(*one, backlog={"night": 5}), [A, B], one, LATER) == []
    assert steps(wanted(*one), [A, B], one, after(seconds=5)) == []
    assert steps(wanted(*one), [A, B, C, gpu("cpu", kind="cpu")], one, LATER) == ["start night@b"]
    assert steps(wanted(*two), [A, B, C, D], two, LATER) == ["start night@c", "start night@d"]


def test_a_written_max_replicas_and_an_autoscaler_bound_it():
    capped = on_demand("night", max_replicas=1)
    one = [engine(capped, A)]
    assert steps(wanted(*one, models=[capped]), [A, B], one, LATER) == []
    two = [engine(NIGHT, A), engine(NIGHT, B, created_at=after(minutes=1))]
    assert steps(wanted(*two, autoscales=True), [A, B, C], two, LATER) == ["drain night@b"]


def test_its_engines_go_when_it_has_ended():
    two = [engine(NIGHT, A), engine(NIGHT, B)]
    assert steps(wanted(*two), [A, B], two, LATER) == []
    assert steps(wanted(*two, backlog={}), [A, B], two, LATER) == ["drain night@a", "drain night@b"]


def test_it_evicts_nothing_that_others_have_lately_used_and_asks_for_no_devices():
    chat = [engine(CHAT, A)]
    decided = decide(wanted(*chat, idle_s=200), [A], chat, LATER)
    assert (decided.steps, decided.status.lacking, decided.status.models) == ((), {}, {})


def test_spot_demand_and_bookings_take_its_device_at_once():
    ready, loading = [engine(NIGHT, A)], [engine(NIGHT, A, state="loading")]
    assert steps(wanted(*ready, waiting_s={"chat": 0}), [A], ready, LATER) == ["drain night@a"]
    assert steps(wanted(waiting_s={"chat": 0}), [A], loading, LATER) == ["stop night@a"]
    assert steps(wanted(waiting_s={"chat": 0}), [A]) == ["start chat@a"]
    assert steps(wanted(*ready, bookings=[booking(CHAT, A)]), [A], ready, LATER) == ["drain night@a"]


def test_a_queue_for_its_own_model_does_not_keep_the_engines_that_only_batches_use():
    two = [engine(NIGHT, A), engine(NIGHT, B)]
    target = wanted(*two, waiting_s={"night": 9, "chat": 1})
    target.loads["night@a"] = ReplicaLoad(1, running=4)
    assert steps(target, [A, B], two, LATER) == ["drain night@b"]


def test_two_models_batches_divide_the_devices_or_take_turns_on_one():
    both, two = {"night": 600, "chat": 60}, [engine(NIGHT, A), engine(NIGHT, B)]
    assert len(steps(wanted(*two, backlog=both), [A, B], two, LATER)) == 1
    even = [engine(NIGHT, A), engine(NIGHT, B), engine(CHAT, C)]
    assert steps(wanted(*even, backlog=both), [A, B, C], even, after(hours=5)) == []
    one = two[:1]
    assert steps(wanted(*one, backlog=both), [A], one, LATER) == []
    assert steps(wanted(*one, backlog=both), [A], one, LATER + timedelta(minutes=20)) == ["drain night@a"]
    assert steps(wanted(backlog={"night": 1, "chat": 1800}), [A]) == ["start chat@a"]
