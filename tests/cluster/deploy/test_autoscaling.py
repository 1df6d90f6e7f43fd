"""Which GPUs a deployed Slotbook takes, asks for and gives back."""

from dataclasses import replace

import pytest

from cluster.config.schema import AutoscaleConfig, ClusterConfig
from cluster.deploy.autoscaling import Autoscaler, NodeGpus, gpus_over_limit, gpus_to_take
from cluster.protocol.demand import GpuDemand, gpu_demand
from tests.support.builders import actual_state, after, booking, engine, gpu, model

A, B = NodeGpus("a", ("a0", "a1")), NodeGpus("b", ("b0", "b1"))
BUSY = GpuDemand(busy=frozenset({"a0", "a1", "b0", "b1"}))


def decide(autoscaler, demand, nodes=(A, B), minutes=0, min_gpus=1, **config):
    rules = AutoscaleConfig(min_gpus=min_gpus)
    return autoscaler.decide(nodes, demand, ClusterConfig(**config), rules, after(minutes=minutes))


@pytest.mark.parametrize(
    ("config", "taken"),
    [
        ({}, {"held": 3, "empty": 8}),
        ({"gpus_per_node": 2}, {"held": 1, "empty": 2}),
        ({"max_gpus": 6}, {"held": 3, "empty": 2}),
        ({"max_gpus": 1}, {}),
    ],
)
def test_it_takes_only_free_gpus_and_only_as_many_as_allowed(config, taken):
    nodes = [NodeGpus("empty", free=8), NodeGpus("held", starting=1, free=3), NodeGpus("theirs")]
    assert gpus_to_take(nodes, ClusterConfig(**config)) == taken


def test_a_lowered_limit_gives_back_what_is_least_needed():
    demand = GpuDemand(booked=frozenset({"a0"}), busy=frozenset({"a1", "b0"}))
    assert gpus_over_limit([A, B], demand, ClusterConfig(gpus_per_node=1)) == {"a1", "b1"}
    assert gpus_over_limit([A, B], demand, ClusterConfig(max_gpus=3)) == {"b1"}
    assert gpus_over_limit([A, B], demand, ClusterConfig()) == set()


def test_bookings_need_gpus_if_theirs_are_gone_or_they_will_turn_out_a_required_engine():
    kept, spare, pair = model("kept"), model("spare", min_replicas=0), model("pair", gpus=2, min_replicas=0)
    a, b, gone = gpu("a"), gpu("b"), [gpu("x"), gpu("y")]
    coming = [booking(spare, a, state="scheduled"), booking(kept, b, state="scheduled"), booking(pair, *gone)]
    seen = actual_state([a, b], [engine(kept, a), engine(spare, b)])
    demand = gpu_demand({m.name: m for m in (kept, spare, pair)}, coming, frozenset(), seen, ["pair"], frozenset())
    assert (demand.for_bookings, demand.for_queues, demand.busy) == ((2, 1), {"pair": 2}, {"a", "b"})


def test_a_booking_asks_at_once_and_a_queue_only_when_it_lasts():
    autoscaler, demand = Autoscaler(), replace(BUSY, for_bookings=(2,), for_queues={"m": 1})
    assert [decide(autoscaler, demand, minutes=at)[0] for at in (0, 1)] == [[2], [2, 1]]
    assert decide(autoscaler, demand, minutes=1, max_gpus=5)[0] == [1]
    assert [decide(autoscaler, one, minutes=2)[0] for one in (BUSY, demand)] == [[], [2]]


def test_gpus_that_came_and_did_not_help_are_neither_asked_for_again_nor_given_back():
    autoscaler, demand = Autoscaler(), GpuDemand(for_queues={"huge": 1}, busy=frozenset({"a0", "a1"}))
    assert [decide(autoscaler, demand, minutes=at) for at in (0, 1, 60)] == [([], set())] * 3


def test_a_node_is_given_back_when_it_has_long_had_no_work_and_no_booking():
    def leaving(demand, **config):
        decide(autoscaler := Autoscaler(), demand, **config)
        assert decide(autoscaler, demand, minutes=14, **config)[1] == set()
        return decide(autoscaler, demand, minutes=15, **config)[1]

    assert leaving(GpuDemand(), min_gpus=0) == {"a", "b"}
    assert leaving(GpuDemand(), min_gpus=1) == {"a"}
    assert leaving(GpuDemand(booked=frozenset({"a1"}), busy=frozenset({"b0"})), min_gpus=0) == set()
    assert leaving(GpuDemand(), min_gpus=0, nodes=[replace(A, is_head=True)]) == set()
    assert decide(Autoscaler(), GpuDemand(), nodes=[], min_gpus=2)[0] == [1, 1]


def test_gpus_that_are_drained_meet_no_want_and_their_bookings_need_others():
    m, a = model("m", min_replicas=0), gpu("a0")
    demand = gpu_demand(
        {"m": m}, [booking(m, a, state="scheduled")], frozenset(), actual_state([a]), [], frozenset(A.devices)
    )
    assert decide(Autoscaler(), demand, nodes=[A])[0] == [1]
    assert decide(Autoscaler(), GpuDemand(unusable=frozenset(A.devices)), min_gpus=3)[0] == [1]
