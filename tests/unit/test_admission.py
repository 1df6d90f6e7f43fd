from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster.errors import Busy, Unavailable
from cluster.ledger.messages import Hold, Replica, Route
from serve_app.admission.pool import OWN, Pool, Ticket
from serve_app.admission.purse import Purse


def replica(name="a", slots=2, **changes):
    return Replica(name, slots, "vllm", "m", **changes)


def route(*replicas, **changes):
    return Route("m", 100, 2, replicas=replicas, **changes)


def enter(pool, tenant="spot", slots=1, at=0):
    pool.enter(ticket := Ticket(tenant, slots, at))
    return ticket


def test_requests_beyond_the_slots_wait_in_order_within_a_bound():
    pool = Pool(route(replica()), queue_size=2, now_s=0)
    first, _, wide, narrow = enter(pool), enter(pool), enter(pool, slots=2), enter(pool)
    with pytest.raises(Busy, match="queue of 2 is full"):
        enter(pool)
    pool.leave(first, 1)
    assert pool.schedule() == []  # the narrow one does not overtake
    pool.leave(wide, 1)
    assert pool.schedule() == [narrow]
    assert (first.reason, narrow.reason) == ("none", "slots")


def test_a_booked_replica_serves_only_its_tenant_whose_queue_is_its_own():
    pool = Pool(route(replica("a", 1, hold=Hold("bk", "acme", True)), replica("b", 1), bookers={"acme": True}), 1, 0)
    assert [enter(pool).replica.id, enter(pool).replica] == ["b", None]
    assert [enter(pool, "acme").replica.id, enter(pool, "acme").replica] == ["a", None]


def test_when_a_booking_begins_others_are_turned_away_and_later_cut_off():
    pool = Pool(route(replica(slots=1)), 5, 0)
    running, waiting, booker = enter(pool), enter(pool, at=1), enter(pool, "acme", at=2)

    def book(**hold):
        held = replica(slots=1, hold=Hold("bk", "acme", **hold))
        pool.update(route(held, bookers={"acme": hold["active"]}, problem="It is booked."), 5, 3)

    book(active=False)
    assert (pool.schedule(), str(waiting.refusal), pool.trespassers()) == ([waiting], "It is booked.", [])
    with pytest.raises(Unavailable):
        enter(pool)
    book(active=False, evict=True)
    assert pool.trespassers() == [running]
    pool.leave(running, 4)
    assert pool.schedule() == []
    book(active=True)
    assert (pool.schedule(), booker.replica.hold.booking) == ([booker], "bk")


def test_a_replica_that_was_down_returns_with_its_next_generation():
    old = replica(generation=1)
    pool = Pool(route(old), 5, 0)
    pool.set_down(old, True)
    ticket = enter(pool)
    pool.update(route(replace(old, generation=2)), 5, 1)
    pool.set_down(old, True)  # stale news
    assert (pool.schedule(), ticket.reason, ticket.replica.generation) == ([ticket], "restarting", 2)


def test_idle_time_counts_from_the_last_completion():
    pool = Pool(route(replica()), 5, 0)
    ticket = enter(pool)
    assert pool.loads(50)["a"].idle_s == 0
    pool.leave(ticket, 60)
    assert pool.loads(70)["a"].idle_s == 10


TENANTS = st.sampled_from(["acme", "rival"])
STEPS = st.one_of(
    st.tuples(st.just("enter"), TENANTS, st.integers(1, 2)),
    st.tuples(st.just("leave"), st.integers(0, 20)),
    st.tuples(st.just("update"), st.none() | TENANTS, st.booleans()),
)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(STEPS, min_size=10, max_size=40))
def test_no_order_of_events_oversells_or_leaks_a_slot(steps):
    pool, tickets, left = Pool(route(replica("a"), replica("b")), 99, 0), [], set()
    for step in steps:
        match step:
            case "enter", tenant, slots:
                tickets.append(enter(pool, tenant, slots))
            case "leave", which if tickets:
                left.add(ticket := tickets[which % len(tickets)])
                pool.leave(ticket, 0)
            case "update", booker, listed:
                held = replica("a", hold=booker and Hold("bk", booker, True))
                pool.update(route(held, *[replica("b")] * listed, bookers={booker: True}), 99, 0)
        pool.schedule()
        running = [ticket for ticket in tickets if ticket.replica and ticket not in left]
        assert all(sum(t.slots for t in running if t.replica.id == name) <= 2 for name in "ab")
        assert all(t.replica.hold is None or t.replica.hold.tenant == t.tenant for t in running)
    for ticket in tickets:
        pool.leave(ticket, 0)
    assert pool.waiting() == []
    assert all(load.running == 0 for load in pool.loads(0).values())


def test_a_reservation_settles_once_and_for_no_more_than_it_holds():
    purse = Purse()
    purse.add("acme", 100)
    first, second = purse.reserve("acme", 60), purse.reserve("acme", 40)
    assert purse.reserve("acme", 1) is None
    assert [purse.settle(first, 10), purse.settle(first, 10), purse.free("acme")] == [10, 0, 50]
    purse.give_back(["acme"])
    assert purse.held() == {"acme": 40}
    assert purse.settle(second, 999) == 40


def test_a_check_of_one_replica_never_waits_for_another():
    pool = Pool(route(replica("a", 1), replica("b", 1)), 5, 0)
    _, on_b = enter(pool), enter(pool)
    check_a, check_b = Ticket(OWN, 1, 0, only="a"), Ticket(OWN, 1, 1, only="b")
    pool.enter(check_a)
    pool.enter(check_b)
    pool.leave(on_b, 2)
    assert pool.schedule() == [check_b]
    pool.update(route(replica("a", 1, state="restarting"), replica("b", 1)), 5, 3)
    assert (pool.schedule(), check_a.replica, pool.waiting()) == ([check_a], None, [])


def test_silence_adds_up_over_requests_that_give_up_until_a_token_comes():
    pool = Pool(route(replica()), 5, 0)
    for start in (0, 100, 200):
        ticket = enter(pool)
        ticket.pulse.expect(ticket, start)
        pool.leave(ticket, start + 30)
    assert pool.loads(999)["a"].silent_s == 90
    ticket = enter(pool)
    ticket.pulse.heard(ticket, 1000)
    assert pool.loads(2000)["a"].silent_s == 0  # it waits for its client
