"""A world is a real ledger, plan and scheduler on a fake clock, around devices whose engines only pretend to load."""

from dataclasses import replace
from datetime import timedelta
from zoneinfo import ZoneInfo

from cluster.booking.calendar import Calendar
from cluster.common.ids import new_id
from cluster.config.schema import Config
from cluster.control.bookings.history import booking_ids, look_up_booking
from cluster.control.bookings.records import LIVE_BOOKINGS
from cluster.control.bookings.sale import BookingRequest
from cluster.control.common import sums
from cluster.control.common.accounts import TENANTS
from cluster.control.devices import BLOCKS
from cluster.control.models.records import PROFILES
from cluster.control.plane.actor import Ledger
from cluster.control.waitlist.decisions import WaitlistRequest
from cluster.protocol.allocation import Allocation
from cluster.protocol.booking import NO_MODEL, Seat
from cluster.protocol.callers import OPERATOR, BootInfo, Caller, ChangeContext
from cluster.protocol.devices import DeviceTelemetry
from cluster.protocol.engines import DeviceStatus, EngineStatus
from cluster.protocol.heartbeat import Heartbeat
from cluster.protocol.records import ProfileMeasured, UsageShipped
from cluster.protocol.verification import CheckResults
from cluster.reconcile import steps
from cluster.reconcile.plan import plan
from serve_app.scheduler.pool import Pool
from tests.support.builders import NOW, FakeClock, actual_state, after, asleep, gpu, model, profile

BERLIN = ZoneInfo("Europe/Berlin")
AS_OPERATOR = ChangeContext(OPERATOR)
AS_ACME = ChangeContext(Caller("acme-key", "acme"))
PROFILE = profile({1: 100, 2: 80, 4: 50}, 20_000)
"""Less the margin, this sells 95, 76, 58.46 and 47.5 tokens/s to each of 1 to 4 streams of the default size."""
PRICES = {"input_mtok": "1", "output_mtok": "2", "seat_tok_s_hour": "0.01"}
MODELS = [model(name, gib=20, min_replicas=0, prices=PRICES) for name in ("m", "other")]
PAIR = model("pair", gpus=2, min_replicas=0, prices=PRICES)
MINUTE = 60_000_000
"""This is the price of a minute in nanos, at 3.60 an hour."""


def booking_in(reader, booking_id):
    return look_up_booking(reader.state, reader.projection.db, booking_id)


def all_bookings(reader):
    """Returns every booking in a reader's log, in the order in which they were made."""
    return [booking_in(reader, booking_id) for booking_id in booking_ids(reader.projection.db)]


class World:
    node = None
    """The gateway says that it is on this node."""

    def __init__(self, paths, devices="ab", models=(*MODELS, PAIR), **config):
        self.paths, self.clock = paths, FakeClock()
        self.config = Config(**{"prices": {"gpu_hour": "3.60"}, "models": models} | config)
        self.devices = [gpu(device) if isinstance(device, str) else device for device in devices]
        self.lost, self.engines, self.pools = set(), {}, {}
        self.wake_s = 2
        self.load_s, self.check, self.generation, self.gateway = 10, "passed", 0, "gateway"
        self.steps, self.measured = [], PROFILE
        self.metadata = self.kv_tokens = None
        """Every model has this metadata, and every engine reports a KV cache of this size."""
        self.dead, self.silent = set(), set()
        """Dead nodes are absent from what is observed, and the owners on silent nodes do not answer."""
        self.readings, self.allocations = {}, {}
        """Both are by device. A device without a reading is empty, and does not say how busy it is."""

    @property
    def services(self):
        return self.ledger.plane.services

    async def open(self, boot=None, operator_sha256=None):
        """Starts Slotbook. If `boot` is that of the last start, only the ledger restarts."""
        if boot is None:
            self.engines, self.pools = {}, {}
        self.boot = boot or BootInfo(new_id("boot"), operator_sha256)
        self.ledger = Ledger(self.config, self.paths, self.boot, self.clock)
        await self.ledger.close()  # Its own timer runs on real time.
        self.state = self.ledger.plane.state
        await self.look()
        if "acme" not in self.state[TENANTS]:
            await self.services.tenants.create(AS_OPERATOR, "acme", None)
        return self

    async def look(self):
        """Runs one turn of the gateway and of the reconciler."""
        self.engines = {name: e for name, e in self.engines.items() if e.spec.devices[0].node not in self.dead}
        await self._report()
        for name, engine in self.engines.items():
            if engine.state == "loading" and (self.clock() - engine.since).total_seconds() >= (
                engine.wake_s or self.load_s
            ):
                loaded = {"start_s": self.load_s, "build": "1", "kv_tokens": self.kv_tokens}
                self.engines[name] = replace(engine, state="ready", since=self.clock(), **loaded)
        statuses = [self._status(device) for device in self.devices if device.node not in self.dead]
        seen = actual_state(statuses, self.engines.values(), self.config.models, self.metadata)
        decided = plan(await self.ledger.target_state(), seen, self.clock())
        for step in decided.steps:
            self._obey(step)
        await self.ledger.observe(seen, decided.status)
        await self.ledger.plane.waitlist.catch_up()

    async def run(self, seconds=0, minutes=0, days=0, step_s=1):
        """Lets time pass, in small steps near anything that happens and in leaps elsewhere."""
        until = self.clock() + timedelta(days, seconds, minutes=minutes)
        while self.clock() < until:
            now, live = self.clock(), self.state[LIVE_BOOKINGS].values()
            claims = (*live, *self.state[BLOCKS].values())
            moments = [at for claim in claims for at in (claim.taken_at, claim.start, claim.end) if at > now]
            due = self.state[Calendar].due(now)
            is_changing = any(not b.is_active or b.is_down for b in due) or any(
                engine.state not in ("ready", "sleeping") for engine in self.engines.values()
            )
            is_changing |= any(one and one.state == "ending" for one in self.allocations.values())
            longest = timedelta(seconds=step_s if is_changing else 50) if due or is_changing else until - now
            self.clock.now = min(until, now + longest, *moments)
            for _ in range(1 + (self.clock() in moments)):
                await self.look()

    async def book(
        self,
        name="m",
        at=None,
        minutes=10,
        rate=None,
        streams=1,
        origin=AS_OPERATOR,
        tenant="acme",
        seat=None,
        **fields,
    ):
        """Books a model. `at` is in minutes after NOW."""
        start, seat = None if at is None else after(minutes=at), seat or (rate and Seat(rate, streams))
        return await self.services.bookings.book(
            origin, BookingRequest(tenant, name, timedelta(minutes=minutes), start, seat, **fields)
        )

    async def active(self, *arguments, **keywords):
        booking = await self.book(*arguments, **keywords)
        while (booking := await self.view(booking)).state != "active":
            assert booking.reason is None, booking.reason
            await self.run(1)
        return booking

    async def bare(self, gpus=1, **keywords):
        return await self.book(NO_MODEL, gpus=gpus, **keywords)

    async def wait(self, name="m", at=None, minutes=10, by=None, notice=0, origin=AS_OPERATOR, tenant="acme", **fields):
        """Joins the waitlist. `at` and the deadline `by` are in minutes after NOW."""
        start, deadline = (None if time is None else after(minutes=time) for time in (at, by))
        request = BookingRequest(tenant, name, timedelta(minutes=minutes), start, **fields)
        return await self.services.waitlist.join(origin, WaitlistRequest(request, deadline, timedelta(minutes=notice)))

    async def profile(self, name="m"):
        await self.services.bookings.cancel(AS_OPERATOR, (await self.active(name)).id)
        assert self.state[PROFILES]

    async def view(self, booking):
        return await self.services.bookings.get(OPERATOR, booking.id)

    async def statement(self, booking):
        statement = await self.services.reports.statement(OPERATOR, booking.id)
        assert sum(line.nanos for line in statement.lines) == statement.charged_nanos
        return statement

    async def lines(self, booking):
        return [(line.item, line.seconds) for line in (await self.statement(booking)).lines]

    async def usage(self, *by, first=None, last=None, **only):
        return await self.services.reports.usage(sums.ReportQuery(only, by, first, last))

    async def ship(self, *runs):
        await self.ledger.report(Heartbeat(self.gateway, usage=UsageShipped(journal=new_id("j"), first=0, runs=runs)))

    def crash_engines(self):
        for name, engine in self.engines.items():
            self.generation += 1
            self.engines[name] = replace(engine, state="loading", since=self.clock(), generation=self.generation)

    def _status(self, device):
        reading, allocation = self.readings.get(device.id, DeviceTelemetry()), self.allocations.get(device.id)
        if allocation and self._state(device) == "ready":
            allocation = self.allocations[device.id] = allocation.after(reading, self.clock())
        if allocation and allocation.state == "overstayed":
            return DeviceStatus(device, "restart_required", f"{allocation.booking} overstayed.", reading)
        return DeviceStatus(device, self._state(device), reading=reading, allocation=allocation)

    def _state(self, device):
        return "unreachable" if device.node in self.silent else "lost" if device.id in self.lost else "ready"

    async def _report(self):
        routes, now_s = self.ledger.plane.publisher.snapshot.routes, (self.clock() - NOW).total_seconds()
        for name, route in routes.items():
            self.pools.setdefault(name, Pool(route, self.config.gateway, now_s)).update(
                route, self.config.gateway, now_s
            )
        ready = {replica.id for route in routes.values() for replica in route.replicas if replica.state == "ready"}
        loads = {
            replica: replace(load, checks=CheckResults(model_check=self.check if replica in ready else None))
            for pool in self.pools.values()
            for replica, load in pool.loads(self.gateway, now_s).items()
        }
        verification_records = tuple(
            ProfileMeasured(key=replica.verification.profile_key, model=name, profile=self.measured)
            for name, route in routes.items()
            for replica in route.replicas
            if replica.verification and not replica.verification.profiled and self.measured
        )
        heartbeat = Heartbeat(
            self.gateway,
            node=self.node,
            loads=loads,
            verification_records=verification_records,
            waiting_s={name: s for name, pool in self.pools.items() if (s := pool.spot_wait_s(now_s)) is not None},
            opted_in_waiting_s={n: s for n, p in self.pools.items() if (s := p.spot_wait_s(now_s, True)) is not None},
            batch_backlog_s={n: s for n, pool in self.pools.items() if (s := pool.batch_backlog_s(now_s)) is not None},
        )
        await self.ledger.report(heartbeat)

    def _obey(self, step):
        self.steps.append(str(step))
        match step:
            case steps.Start(spec):
                self.generation += 1
                now, sleeper = self.clock(), self.engines.get(spec.id)
                woken = {"wake_s": self.wake_s, "host_bytes": sleeper.host_bytes} if sleeper else {}
                self.engines[spec.id] = EngineStatus(
                    spec, "loading", now, now, spec.footprint.total_bytes, self.generation, **woken
                )
            case steps.Allocate(device, booking):
                self.allocations[device.id] = Allocation.begin(booking, self.clock())
            case steps.Deallocate(device):
                self.allocations[device.id] = self.allocations[device.id].ended(self.clock(), step.has_workspace)
            case steps.Sleep(spec):
                self.engines[spec.id] = asleep(self.engines[spec.id], since=self.clock())
            case steps.Drain(spec):
                self.engines[spec.id] = replace(self.engines[spec.id], state="draining", drain_by=step.by)
            case steps.Stop(spec):
                del self.engines[spec.id]
