"""Any order of bookings, time, lost devices and nodes, drains and crashes keeps the ledger's promises."""

import asyncio
import os
import shutil
import tempfile
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from itertools import combinations
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from cluster.booking.recurrence import Recurrence
from cluster.common.errors import Conflict, Refusal
from cluster.common.paths import Paths
from cluster.control.bookings.records import LIVE_BOOKINGS, BookingEnded
from cluster.control.bookings.sale import BookingRequest
from cluster.control.common import sums
from cluster.control.common.accounts import ACCOUNTS, account_nanos
from cluster.control.devices import DEVICES, DRAINS, drained_devices
from cluster.control.plane.integrity import violations
from cluster.control.registry import SCHEMA
from cluster.control.waitlist.decisions import WaitlistRequest, lacks_room
from cluster.control.waitlist.records import WAITING, in_order
from cluster.ledger.log import Log
from cluster.ledger.projection import Projection
from cluster.ledger.reader import Reader
from cluster.ledger.stores import Folder
from cluster.protocol.booking import Seat
from cluster.protocol.callers import OPERATOR, Caller, ChangeContext
from loadtest.chaos.waitlist import broken_promises
from tests.support.builders import gpu, run
from tests.support.world import AS_OPERATOR, BERLIN, MINUTE, World, all_bookings

SPEEDS = [95, 76, 58.46, 47.5]
READER = Seat(30, prompt_tokens=4000, requests_per_minute=90)
"""Its prompts take 30% of the engine's time."""
SOON = st.sampled_from([None, 0.5, 2, 3, 5, 6, 10, 12, 20])
LENGTHS = st.sampled_from([0.1, 1, 2, 3, 5, 8])
GPUS = [gpu("a", "one"), gpu("b", "one"), gpu("c", "two"), gpu("d", "two")]
NODES = st.sampled_from(["one", "two"])
WHICH = st.integers(0, 50)


class Ledgers(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder, self.runner = Path(tempfile.mkdtemp()), asyncio.Runner()
        self.do = self.runner.run
        self.ended = {}

    @initialize()
    def open(self):
        paths = Paths(self.folder, self.folder)
        capacity = {"cancel_notice": "2m", "cancel_fee_percent": 33, "gpus_at_once": len(GPUS)}
        self.w = self.do(World(paths, GPUS, capacity=capacity, gateway={"drain_timeout": "5s"}).open())
        self.w.load_s = 2
        self.do(self.w.services.tenants.create(AS_OPERATOR, "paid", 40 * MINUTE))
        self.do(self.w.profile())

    @rule(
        tenant=st.sampled_from(["acme", "paid"]),
        what=st.sampled_from(["m", "other", "pair", Seat(80), Seat(60), Seat(50, 2), Seat(10), READER]),
        ahead=SOON,
        minutes=LENGTHS,
        times=st.sampled_from([None, None, None, 2]),
    )
    def book(self, tenant, what, ahead, minutes, times):
        name, seat = ("m", what) if isinstance(what, Seat) else (what, None)
        start = ahead and self.w.clock() + timedelta(minutes=ahead)
        repeat = Recurrence(BERLIN, range(7), count=times) if times and start else None
        before = dict(self.w.state[LIVE_BOOKINGS])
        try:
            self.do(
                self.w.services.bookings.book(
                    AS_OPERATOR, BookingRequest(tenant, name, timedelta(minutes=minutes), start, seat, repeat=repeat)
                )
            )
        except Refusal as refusal:
            assert self.w.state[LIVE_BOOKINGS] == before
            if refusal.code == "no_capacity" and not repeat:
                again = BookingRequest("acme", name, timedelta(minutes=minutes), refusal.next_available, seat)
                assert self.do(self.w.services.bookings.quote(OPERATOR, again)).start == refusal.next_available
        for booking in before.values():
            now = self.w.state[LIVE_BOOKINGS][booking.id]
            assert (now.start, now.end) == (booking.start, booking.end)
            assert now.devices == booking.devices or booking.state == "scheduled"
        for booking in self.w.state[LIVE_BOOKINGS].values():
            assert booking.id in before or drained_devices(self.w.state).isdisjoint(booking.devices)

    @rule(what=st.sampled_from(["m", "pair", Seat(80)]), load_s=st.sampled_from([2, 40]))
    def book_back_to_back(self, what, load_s):
        """The first may load too slowly to get all its time."""
        self.w.load_s = load_s
        for ahead in (None, 1):
            self.book("acme", what, ahead, 1, None)

    @rule(
        tenant=st.sampled_from(["acme", "acme", "paid"]),
        terms=st.sampled_from([{"model": "pair"}, {"model": "", "gpus": 3}, {"model": "m", "seat": Seat(80)}]),
        ahead=st.sampled_from([2, 5, 12]),
        minutes=LENGTHS,
        slack=st.sampled_from([0, 0, 1, 6]),
    )
    def several_wait_for_one_time(self, tenant, terms, ahead, minutes, slack):
        start, duration = self.w.clock() + timedelta(minutes=ahead), timedelta(minutes=minutes)
        request = BookingRequest(tenant, duration=duration, start=start, **terms)
        wanted = WaitlistRequest(request, start + duration + timedelta(minutes=slack))
        for _ in range(4):
            with suppress(Refusal):
                self.do(self.w.services.waitlist.join(AS_OPERATOR, wanted))

    @precondition(lambda self: self.w.state[WAITING])
    @rule(which=WHICH)
    def withdraw(self, which):
        waiting = in_order(self.w.state)
        self.do(self.w.services.waitlist.withdraw(AS_OPERATOR, waiting[which % len(waiting)].id))

    @precondition(lambda self: self.w.state[LIVE_BOOKINGS])
    @rule(which=WHICH, minutes=LENGTHS)
    def extend(self, which, minutes):
        with suppress(Refusal):
            self.do(
                self.w.services.bookings.extend(
                    AS_OPERATOR, self._pick(self.w.state[LIVE_BOOKINGS], which).id, timedelta(minutes=minutes)
                )
            )

    @precondition(lambda self: self.w.state[LIVE_BOOKINGS])
    @rule(which=WHICH, even_if_ended=st.booleans())
    def cancel(self, which, even_if_ended):
        booking = self._pick(self.w.state[LIVE_BOOKINGS] | (self.ended if even_if_ended else {}), which)
        self.do(self.w.services.bookings.cancel(ChangeContext(Caller("key", booking.tenant)), booking.id))

    @rule(seconds=st.sampled_from([1, 5, 20, 61, 200]))
    def time_passes(self, seconds):
        self.do(self.w.run(seconds, step_s=4))

    @rule(nanos=st.integers(0, 1000))
    def tokens_are_used(self, nanos):
        self.do(self.w.ship(run(nanos=nanos, at=self.w.clock())))

    @rule(nanos=st.sampled_from([1000, 10 * MINUTE]))
    def usage_arrives_late(self, nanos):
        self.do(self.w.ship(run("paid", nanos=nanos, at=self.w.clock())))

    @rule(what=st.sampled_from(["m", "other", "pair", Seat(60)]), how=st.sampled_from(["dead", "drained"]))
    def a_node_leaves_under_an_active_booking(self, what, how):
        self.book("acme", what, None, 8, None)
        self.time_passes(20)
        for booking in [booking for booking in self._all() if booking.is_active][-1:]:
            node = self.w.state[DEVICES][booking.devices[0]].value.node
            self.a_node_dies_or_returns(node) if how == "dead" else self.a_drain_begins_or_is_undone(node)

    @rule(node=NODES)
    def a_node_dies_or_returns(self, node):
        self.w.dead ^= {node}
        self.do(self.w.look())
        gone = {device.id for device in GPUS if device.node in self.w.dead}
        resting = self.do(self.w.ledger.target_state()).blocked
        active = [booking for booking in self.w.state[LIVE_BOOKINGS].values() if booking.is_active]
        assert all(gone.isdisjoint(b.devices) or (b.is_down and resting & set(b.devices)) for b in active)

    @rule(node=NODES)
    def a_node_falls_silent_or_answers(self, node):
        self.w.silent ^= {node}
        self.do(self.w.look())

    @rule(node=NODES)
    def a_drain_begins_or_is_undone(self, node):
        self.do(self.w.look())
        active = {booking.id for booking in self.w.state[LIVE_BOOKINGS].values() if booking.is_active}
        nodes = self.w.services.nodes
        self.do((nodes.undo_drain if node in self.w.state[DRAINS] else nodes.drain)(AS_OPERATOR, node))
        self.do(self.w.look())
        assert active <= self.w.state[LIVE_BOOKINGS].keys()

    @rule()
    def every_node_is_back(self):
        self.w.dead, self.w.silent, self.w.lost = set(), set(), set()
        for node in list(self.w.state[DRAINS]):
            self.do(self.w.services.nodes.undo_drain(AS_OPERATOR, node))
        self.do(self.w.look())

    @rule(device=st.sampled_from("abc"))
    def a_device_is_lost_or_returns(self, device):
        self.w.lost ^= {device}
        self.do(self.w.look())

    @rule(device=st.sampled_from("abc"), ahead=SOON, minutes=LENGTHS)
    def maintenance(self, device, ahead, minutes):
        start = ahead and self.w.clock() + timedelta(minutes=ahead)
        with suppress(Conflict):
            self.do(
                self.w.services.maintenance.schedule(AS_OPERATOR, (device,), start, timedelta(minutes=minutes), None)
            )

    @rule(what=st.sampled_from(["engines", "ledger", "all", "projection"]), away_s=st.sampled_from([0, 30, 400]))
    def crash(self, what, away_s):
        if what == "engines":
            return self.w.crash_engines()
        self.w.ledger.plane.reader.projection.db.close()
        if what == "projection":
            shutil.rmtree(self.w.paths.projection)
        self.w.clock.advance(seconds=away_s)
        return self.do(self.w.open(self.w.boot if what == "ledger" else None)) and None

    @invariant()
    def no_new_request_gets_the_window_of_an_entry(self):
        self.do(self.w.ledger.plane.waitlist.catch_up())
        for entry in (entry for entry in in_order(self.w.state) if entry.terms.tenant == "acme"):
            assert self.w.clock() <= entry.waits_until
            request = replace(entry.terms.request, start=max(entry.earliest_start, self.w.clock()))
            with pytest.raises(Refusal) as refused:
                self.do(self.w.services.bookings.quote(OPERATOR, request))
            if not lacks_room(refused.value):  # Dead nodes may leave too few GPUs, or none.
                shown = self.do(self.w.services.waitlist.get(OPERATOR, entry.id))
                assert shown.hindrance.code == refused.value.code in ("does_not_fit", "not_bookable")

    @invariant()
    def nothing_is_oversold(self):
        parts = [
            replace(b, **vars(assignment))
            for b in self._all()
            if b.is_active or not b.is_live
            for assignment in b.assignments
        ]
        for bookings in (self._promised(), [part for part in parts if part.end > part.start]):
            for booking in bookings:
                here = [
                    b for b in bookings if set(b.devices) & set(booking.devices) and b.start <= booking.start < b.end
                ]
                if len(here) > 1:
                    assert all(b.seat and b.devices == booking.devices for b in here)
                    speed = SPEEDS[sum(b.seat.streams for b in here) - 1]
                    for one in here:
                        reading = sum(b.seat.input_tokens_per_s for b in here if b is not one) / 20_000
                        assert min(speed, (speed + 0.01) / 0.95 * (1 - reading)) >= one.seat.tokens_per_s

    @invariant()
    def other_models_have_their_changeover(self):
        for first, second in combinations(sorted(self._promised(), key=lambda b: b.start), 2):
            if set(first.devices) & set(second.devices) and (first.model, first.devices) != (
                second.model,
                second.devices,
            ):
                assert first.end <= second.taken_at

    @invariant()
    def the_accounts_add_up(self):
        state, bookings = self.w.state, self._all()
        assert (sum(state[ACCOUNTS].values()), violations(state, (b for b in bookings if not b.is_live))) == (0, [])
        settled = sum(booking.settled_nanos or 0 for booking in bookings)
        assert settled == account_nanos(state, "acme", "bookings") + account_nanos(state, "paid", "bookings")
        statements = [self.do(self.w.statement(booking)) for booking in bookings]
        assert all(0 <= statement.charged_nanos <= statement.price_nanos for statement in statements)
        charged = sum(statement.charged_nanos for statement in statements)
        charged += account_nanos(state, "acme", "spot") + account_nanos(state, "paid", "spot")
        earned = self.do(self.w.services.reports.earnings(sums.ReportQuery({}))).earned_nanos
        assert self.do(self.w.usage()).charged_nanos == charged == earned

    @invariant()
    def an_ended_booking_never_changes(self):
        now = {booking.id: booking for booking in self._all() if not booking.is_live}
        assert self.ended.items() <= now.items()
        self.ended = now

    def teardown(self):
        try:
            if hasattr(self, "w"):
                self._replay_equals_the_live_state_and_nothing_settled_twice()
        finally:
            self.runner.close()
            shutil.rmtree(self.folder)

    def _replay_equals_the_live_state_and_nothing_settled_twice(self):
        store = Folder(self.w.paths.ledger)
        for projection in (Projection(SCHEMA), Projection(SCHEMA, self.w.paths.projection, read_only=True)):
            replayed = Reader(store, projection)
            assert replayed.state.differences(self.w.state) == []
            assert all_bookings(replayed) == self._all()
        events = [
            event for record in Log(store, SCHEMA).replay() for change in record.changes for event in change.events
        ]
        assert Counter(e.booking for e in events if isinstance(e, BookingEnded)) == Counter(self.ended.keys())
        assert list(broken_promises(events)) == []

    def _all(self):
        return all_bookings(self.w.ledger.plane.reader)

    def _promised(self):
        """Each live booking, from when it came to its devices."""
        return [replace(booking, **vars(booking.assignments[-1])) for booking in self.w.state[LIVE_BOOKINGS].values()]

    def _pick(self, bookings, which):
        """By an order that does not depend on ids, which are random."""
        made = [booking for booking in self._all() if booking.id in bookings]
        return made[which % len(made)]


TestLedgers = Ledgers.TestCase
TestLedgers.settings = settings(
    max_examples=int(os.environ.get("SLOTBOOK_TEST_EXAMPLES", 30)),
    stateful_step_count=50,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
