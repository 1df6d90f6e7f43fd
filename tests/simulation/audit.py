"""Checks the product's promises against the log and what clients were told, and never against the ledger's memory."""

from collections import Counter, defaultdict
from datetime import timedelta

from cluster.booking.calendar import Calendar
from cluster.booking.usage import debits_of_runs
from cluster.control.batches.records import BATCHES
from cluster.control.bookings.records import (
    ENDED_BOOKINGS,
    LIVE_BOOKINGS,
    ActiveBookingMoved,
    BookingEnded,
    BookingMade,
    BookingMoved,
    BookingStarted,
)
from cluster.control.common.accounts import TENANTS, account_nanos
from cluster.control.devices import DEVICES
from cluster.control.hosts.records import HOSTS
from cluster.control.plane.integrity import violations
from cluster.control.registry import SCHEMA
from cluster.ledger.log import Log
from cluster.protocol.actual_state import ActualState
from cluster.protocol.callers import QuotaKey
from cluster.protocol.heartbeat import LEASE_S
from cluster.protocol.records import HostCheckFailed, UsageRecord, UsageShipped
from tests.simulation.loop import Broken, now_s, require
from tests.simulation.replicas import INPUT_TOKENS
from tests.support.builders import NOW

PREPAID = "paid"
BALANCE = QuotaKey("balance", PREPAID)

_NEW_LEDGER_WAITS_S = 15


def ledger_time():
    return NOW + timedelta(seconds=now_s())


class Audit:
    def __init__(self, deployment):
        self.state, self.log = SCHEMA.new_state(), Log(deployment.store, SCHEMA)
        self.credits, self.bookings = [], []
        """These are the credits and the bookings that were acknowledged."""
        self.untrusted_prompts = 0
        self._d = deployment
        self._made, self._ended = {}, {}
        self._runs, self._unbooked, self._billed = {}, {}, set()
        """These hold, by id, each run as it was journalled, the entry of each unbilled run, and the billed runs."""
        self.batch_runs, self._batch_charges = {}, defaultdict(list)
        """These hold, by id, each batch's answer as it was billed, and what gateways have paid for it."""
        self._due_s = dict.fromkeys(deployment.entries, LEASE_S)
        """At these times the ledger may give each gateway's leases to others, unless it hears from the gateway."""
        self._unheard = set()
        """The present ledger has not heard from these gateways. It waits for none whose node Ray has given up."""
        self._at_stake = Counter()
        self._forgiven = self._forgivable = 0

    # What clients and gateways did

    def watch_journal(self, entry):
        def append(fields, append=entry.gateway.journal.append):
            run = UsageRecord(**fields)
            require(run.id not in self._runs, f"charged twice: {run.id} was journalled again")
            require(run.tier != "batch" or not run.nanos, f"mischarged: a batch has no answer for {run}")
            longest = self._d.config.gateway.run_timeout + timedelta(minutes=1)
            require(timedelta(seconds=-1) < ledger_time() - run.at < longest, f"misdated: {run}")
            require(run.replica or not (run.nanos or run.output_tokens), f"mischarged: nobody answered {run}")
            require(not (run.overflow and (run.booking or run.missed_ms)), f"miscounted: {run} overflowed")
            self._runs[run.id], self._unbooked[run.id] = run, entry
            append(fields)

        def add(run, add=entry.gateway.batch_usage.add):
            self._batch_charges[run.id].append(run.nanos)
            add(run)

        entry.gateway.journal.append, entry.gateway.batch_usage.add = append, add

    def note_prompt(self, replica, prompt):
        """A tenant's prompt is its name."""
        for b in self.state[LIVE_BOOKINGS].values() if prompt in self.state[TENANTS] else ():
            is_theirs = b.is_active and not (b.seat or b.is_down) and ledger_time() < b.end
            is_intrusion = is_theirs and (b.bare or b.tenant != prompt) and replica.devices & set(b.devices)
            require(not is_intrusion, f"oversold: {prompt} was let onto {replica.id} during {b.id}")

    def note_untrusted_prompt(self, prompt, snapshot):
        """The gateway that holds the tunnel must go by its own snapshot, whatever another gateway believes."""
        callers = [caller for caller in snapshot.callers.values() if caller.tenant == prompt]
        self.untrusted_prompts += bool(callers)
        has_opted_in = prompt != PREPAID and all(caller.untrusted_hosts for caller in callers)
        require(has_opted_in, f"disclosed: a prompt of {prompt} went to an untrusted host")

    def input_of(self, run):
        """Returns the input tokens to be paid for, which the gateway estimates for an untrusted host."""
        if not self._d.setup.has_untrusted_host or run.tenant == PREPAID:
            return INPUT_TOKENS
        require(run.input_tokens < 4 * INPUT_TOKENS, f"mischarged: a host was believed in {run}")
        return run.input_tokens

    def note_answer(self, run_id, tokens, model):
        require(run := self._runs.get(run_id), f"unbilled: {run_id} was answered, and is in no journal")
        read = self.input_of(run)
        prompt, price = 1000 * read, 1000 * read + 2000 * tokens
        least = 0 if run.booking else prompt if run.paused_ms and self.was_booked(run) else price
        is_right = (run.model, run.output_tokens) == (model, tokens) and least <= run.nanos <= price
        require(is_right, f"mischarged: {tokens} tokens were answered, and journalled as {run}")

    def tier_of(self, run_id):
        return self._runs[run_id].tier

    def note_overflow(self, run_id, reason):
        """The statement must say of an answer what its header said, even if a later attempt got the seat."""
        run = self._runs[run_id]
        counted = run.overflow or (run.terms and run.terms.waited_for if reason else None)
        require(counted == reason, f"miscounted: an answer that overflowed for {reason} was journalled as {run}")

    def was_booked(self, run):
        """If its tenant had a booking meanwhile, a later attempt of the run may have been free."""
        self.read_on()
        theirs = (b for b in (*self.state[LIVE_BOOKINGS].values(), *self._ended.values()) if b.tenant == run.tenant)
        # A gateway that has not heard of the end honours a booking for its lease. Other runs then name that booking.
        at = run.at - timedelta(seconds=LEASE_S * (run.tier == "batch"))
        return any(b.model == run.model and b.start <= ledger_time() and at < b.end for b in theirs)

    def note_lost(self, node):
        """Usage is forgiven only with its disk."""
        for run in [self._runs[name] for name, at in self._unbooked.items() if at.node is node]:
            del self._unbooked[run.id]
            self._forgivable += run.nanos * (run.tenant == PREPAID)  # A heartbeat in flight may yet bring it.

    def note_booking(self, booking):
        self.read_on()
        require(booking in self._made, f"lost: the booking {booking} was acknowledged")
        self.bookings.append(booking)

    def note_cancellation(self, booking):
        self.read_on()
        require(booking in self._ended, f"lost: the cancellation of {booking} was acknowledged")

    def note_heartbeat(self, report):
        if report.gateway == self._d.entries[report.node].gateway.id:
            if now_s() > self._due_s[report.node]:  # It may have become overdue since the last check.
                self.check_money()
            self._due_s[report.node] = now_s() + LEASE_S
            self._unheard.discard(report.node)
            self._forgivable += self._at_stake.pop(report.node, 0)

    def note_new_ledger(self):
        self._unheard = set(self._d.entries)
        self._due_s = {name: min(due_s, now_s() + _NEW_LEDGER_WAITS_S) for name, due_s in self._due_s.items()}

    # At every moment

    def read_on(self):
        for record in self.log.replay():
            for change in record.changes:
                self.state.apply(change)
                for event in change.events:
                    self._note(event)
            require(not (found := violations(self.state, self._ended.values())), f"oversold or overdrawn: {found}")

    def check_money(self):
        """The ledger forgives what a balance does not cover, so only here would too much leased show."""
        self.read_on()
        promised = Counter()
        for name, entry in self._unbooked.items():
            promised[entry.name] += self._runs[name].nanos * (self._runs[name].tenant == PREPAID)
        for name, entry in self._d.entries.items():
            if entry.is_running:
                unbilled = (run for run in entry.gateway.batch_usage.runs.values() if run.id not in self.batch_runs)
                promised[name] += (entry.gateway.lease_pool.unspent() + debits_of_runs(unbilled))[BALANCE]
            if now_s() > self._due_s[name] or (name in self._unheard and not entry.node.is_listed):
                self._at_stake[name] = max(self._at_stake[name], promised[name])
        excess = promised.total() + self._forgiven - account_nanos(self.state, PREPAID, "available")
        allowed = self._forgivable + self._at_stake.total()
        require(excess <= allowed, f"overdrawn: gateways hold or have spent {excess - allowed} nanos too many")

    def _require_consent(self, booking):
        nodes = (self.state[DEVICES][device].value.node for device in booking.devices if device in self.state[DEVICES])
        is_exposed = any(node in self.state[HOSTS] and not self.state[HOSTS][node].trusted for node in nodes)
        is_allowed = self.state[TENANTS][booking.tenant].untrusted_hosts
        require(is_allowed or not is_exposed, f"disclosed: {booking.id} was put on an untrusted host")

    def _note(self, event):
        is_placed = isinstance(event, BookingMade | BookingMoved | ActiveBookingMoved | BookingStarted)
        if is_placed and event.booking in self.state[LIVE_BOOKINGS]:
            self._require_consent(self.state[LIVE_BOOKINGS][event.booking])
        match event:
            case BookingMade():
                require(event.end - event.start not in self._made.values(), f"charged twice: {event}")
                self._made[event.booking] = event.end - event.start
            case HostCheckFailed():
                raise Broken(f"misjudged: the host's answers were right, and yet {event}")
            case BookingEnded():
                self._ended[event.booking] = self.state[ENDED_BOOKINGS][event.booking].value
            case UsageShipped() if event.journal in self.state[BATCHES]:
                for run in event.runs:
                    require(run.id not in self.batch_runs, f"charged twice: {run.id}")
                    paid = [nanos for nanos in self._batch_charges[run.id] if nanos >= run.nanos]
                    require(paid, f"mischarged: {run}")
                    self.batch_runs[run.id] = run
                    self._forgiven += min(paid) - run.nanos
            case UsageShipped():
                for run in event.runs:
                    require(run.id not in self._billed, f"charged twice: {run.id}")
                    require((forgiven := self._runs[run.id].nanos - run.nanos) >= 0, f"mischarged: {run}")
                    require(run.tenant == PREPAID or not forgiven, f"mischarged: {run}")
                    self._billed.add(run.id)
                    self._unbooked.pop(run.id, None)
                    self._forgiven += forgiven

    # Once the faults have stopped

    def unresolved(self):
        yield from self._of_the_ledger()
        running = {entry.gateway.id for entry in self._d.entries.values()}
        for name, entry in self._d.entries.items():
            yield from (f"{what} at {name}" for what in _of_gateway(entry.gateway, running))
        yield from self._of_engines()
        if len(self._d.live_drivers) != 1:
            yield f"{len(self._d.live_drivers)} drivers run"

    def booking_states(self):
        return Counter(booking.state for booking in (*self.state[LIVE_BOOKINGS].values(), *self._ended.values()))

    def _of_the_ledger(self):
        ledger, now = self._d.ledger, ledger_time()
        if self._unbooked:
            yield f"unbilled: {list(self._unbooked)}"
        if differences := self.state.differences(ledger.plane.state):
            yield f"lost: the ledger's books differ from its log: {differences}"
        if (credit := -account_nanos(self.state, PREPAID, "credit")) != sum(self.credits):
            yield f"lost or doubled: the credit is {credit}, and {sum(self.credits)} was acknowledged"
        in_service = {
            status.device.id
            for status in (ledger.plane.cluster.actual or ActualState()).devices
            if status.state == "ready"
        }
        if away := {device.id for node in self._d.machines for device in node.devices} - in_service:
            yield f"not back in service: {sorted(away)}"
        held = sum(entry.gateway.lease_pool.unspent()[BALANCE] for entry in self._d.entries.values())
        if (leased := ledger.plane.gateways.leased(BALANCE)) != held:
            yield f"leaked: the ledger has leased {leased} nanos, and the gateways hold {held}"
        for booking in self.state[LIVE_BOOKINGS].values():
            if booking.start <= now and (not booking.is_active or booking.is_down or booking.end < now):
                yield f"the booking {booking} is neither served nor ended"

    def _of_engines(self):
        engines = [e for n in self._d.machines for owner in n.owners.values() for e in owner.engines.values()]
        engines = [engine for engine in engines if engine.state != "sleeping"]
        booked = {device for b in self.state[Calendar].due(ledger_time()) for device in b.devices}
        trusted = self._d.nodes.values() if self._d.setup.has_untrusted_host else self._d.machines
        for_everyone = {device.id for node in trusted for device in node.devices}
        free = len(for_everyone - booked)
        for model in (model for model in self._d.config.models if model.runs_engines):
            own = (e for e in engines if e.spec.model.name == model.name and e.spec.devices[0].id in for_everyone)
            running = sum(engine.state == "ready" for engine in own)
            if running < min(model.min_replicas, free):
                yield f"{model.name} has {running} of its min_replicas"
        yield from (f"{engine.spec.id} is {engine.state}" for engine in engines if engine.state != "ready")
        if len({engine.spec.devices for engine in engines}) < len(engines):
            yield "two engines are on a device with room for one"


def _of_gateway(gateway, running):
    held = {
        "slots": sum(load.running + load.batch_running for load in gateway.dispatcher.loads().values()),
        "requests": len(gateway.dispatcher._handles) + len(gateway.router._leases),
        "unfinished runs": gateway.unfinished,
        "nanos in holds": gateway.lease_pool._reserved[BALANCE],
        "nanos for batches' answers": gateway.batch_usage.charges.total(),
        "places in keys' limits": sum(limiter.running for limiter in gateway.rate_limiter._by_key.values()),
    }
    yield from (f"leaked: {count} {what}" for what, count in held.items() if count)
    for pool in gateway.dispatcher.pools.values():
        yield from (f"{replica.id} is taken to be down" for replica in pool.replicas.down())
    if not gateway.is_ready or {peer.gateway for peer in gateway.directory.live_peers} != running - {gateway.id}:
        yield "the gateway is not ready, or lacks peers"
