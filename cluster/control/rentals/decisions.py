"""Decides when a rental begins, when its machine is drained, and when that may be stopped."""

from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterable
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from cluster.booking.calendar import Calendar
from cluster.booking.flavors import can_run
from cluster.common.ids import stable_hash
from cluster.common.units import to_nanos
from cluster.config.models import ModelConfig
from cluster.config.rent import FlavorConfig, RentConfig
from cluster.control.common.service import ServiceContext
from cluster.control.devices import DRAINS
from cluster.control.hosts.decisions import add_host, remove_host
from cluster.control.hosts.records import HOSTS
from cluster.control.nodes import DrainBegun
from cluster.control.rentals.caps import Caps
from cluster.control.rentals.needs import flavors_meeting
from cluster.control.rentals.records import RENTALS, Rental, RentalBegun, RentalEnding
from cluster.control.waitlist.records import WAITING
from cluster.ledger.records import Event
from cluster.ledger.state import Events, LedgerState
from cluster.protocol.demand import GpuNeed, Spells
from cluster.protocol.engine_choice import devices_needed
from cluster.protocol.engines import DeviceStatus, EngineStatus

_TO_LEAVE = timedelta(seconds=30)
"""A machine has this long for its engines to stop, after their drain timeout and before its own."""
_TO_PROFILE = timedelta(minutes=1)
_NO_FLAVOR = "No flavor could serve it."


def begin_ending(state: LedgerState, host: str, reason: str, blamed: str | None = None) -> Events:
    if not state[RENTALS][host].ending:
        yield RentalEnding(host=host, reason=reason, blamed=blamed)
    if host in state[HOSTS] and host not in state[DRAINS]:
        yield DrainBegun(node=host)


def end_at_once(state: LedgerState, host: str, reason: str, blamed: str | None = None) -> Events:
    """Removes the host, which revokes its token and lets its machine be stopped."""
    if not state[RENTALS][host].ending:
        yield RentalEnding(host=host, reason=reason, blamed=blamed)
    if host in state[HOSTS]:
        yield from remove_host(state, host)


@dataclass
class RentalTimers:
    """A restart of the ledger starts these afresh, which only delays a decision."""

    needed: Spells = field(default_factory=Spells)
    worked_at: dict[str, datetime] = field(default_factory=dict)
    cut_off: Spells = field(default_factory=Spells)


class RentalPlanner:
    """Makes one moment's decisions. `rent` is None once the setting has been removed."""

    def __init__(self, context: ServiceContext, timers: RentalTimers, needs: Iterable[GpuNeed], now: datetime) -> None:
        self._context, self._state, self._timers, self._now = context, context.state, timers, now
        self._actual, self._target = context.cluster.require_actual(), context.target_state()
        self._rent, self._needs = context.config.rent, list(needs)
        self._unused = {host: self._unused_gpus(rental) for host, rental in self._state[RENTALS].items()}
        self._awaited: set[str] = set()
        """These machines are idle, but are kept for a booking that is about to begin."""

    def begin(self, new_host: Callable[[], tuple[str, str]]) -> Generator[Event, None, dict[str, str]]:
        """Rents a machine for each need that no other could meet, and returns why it does not for the rest.

        `new_host` returns a name and the hash of a token.
        """
        refusals: dict[str, str] = {}
        lasted = self._timers.needed.note((need.key for need in self._needs), self._now)
        if not (rent := self._rent):
            return refusals
        caps = Caps(self._state, rent, self._now)
        for need in self._needs:
            flavors = flavors_meeting(self._context, rent, need)
            if self._is_covered(need, {flavor.name for flavor in flavors}):
                continue
            if need.is_queue and lasted[need.key] < rent.queued_for:
                continue
            refusals[need.why] = _NO_FLAVOR
            for flavor in flavors:
                terms = self._terms(rent, flavor, need)
                if refusal := self._refusal(need, terms) or caps.refusal(terms):
                    refusals[need.why] = refusal
                    continue
                host, sha256 = new_host()
                yield from add_host(
                    self._state,
                    host,
                    sha256,
                    trusted=rent.trusted,
                    share_percent=0,
                    is_single_use=True,
                    gpu_type=flavor.gpu_type,
                )
                yield terms.model_copy(update={"host": host})
                self._unused[host] = flavor.gpus - need.gpus
                del refusals[need.why]
                caps = Caps(self._state, rent, self._now)
                break
        return refusals

    def end(self, is_configured: Callable[[str], bool]) -> Events:
        """Drains the machines that are no longer wanted, and removes each one's host once nothing runs there."""
        state, now, rentals = self._state, self._now, list(self._state[RENTALS].values())
        worked_at = self._timers.worked_at = {r.host: self._worked_at(r) for r in rentals if r.joined_at}
        idle = {
            host: now - at for host, at in worked_at.items() if at < now and not self._is_busy(state[RENTALS][host])
        }
        cut_off = self._timers.cut_off.note((r.host for r in rentals if r.joined_at and not self._answers(r)), now)
        for rental in rentals:
            host, terms = rental.host, rental.terms
            rent = self._rent if is_configured(host) else None
            unmet = None if rental.was_used or host not in idle else terms.need_key
            if host not in state[HOSTS]:
                yield from end_at_once(state, host, "its host was removed", terms.need_key)
            elif now >= terms.timeout_at:
                yield from end_at_once(state, host, "its timeout came", unmet)
            elif not rental.joined_at and now >= terms.join_by:
                yield from end_at_once(state, host, "it did not join in time", terms.flavor_key)
            elif host in cut_off and cut_off[host] >= terms.join_by - rental.begun_at:
                yield from end_at_once(state, host, "it was cut off and did not come back", terms.flavor_key)
            elif rental.ending or now >= terms.serves_until:
                ending = end_at_once if self._is_empty(rental) else begin_ending
                yield from ending(state, host, "its timeout is near", unmet)
            elif not rent and (host in idle or not rental.joined_at):
                yield from begin_ending(state, host, "its launcher is no longer configured")
            elif rent and host in idle and idle[host] >= rent.idle_for:
                yield from begin_ending(state, host, "it was idle" if rental.was_used else "nobody used it", unmet)

    # Beginning

    def _is_covered(self, need: GpuNeed, flavors: Collection[str]) -> bool:
        """Gives the need the GPUs of a machine that is starting or unused. If those do not help, more would not."""
        for host, rental in self._state[RENTALS].items():
            terms = rental.terms
            lasts = (need.until or self._now) <= terms.serves_until
            if lasts and terms.flavor in flavors and self._unused[host] >= need.gpus:
                self._unused[host] -= need.gpus
                if not (need.is_queue or need.until):
                    self._awaited.add(host)
                self._profile_for(need, rental)
                return True
        return False

    def _profile_for(self, need: GpuNeed, rental: Rental) -> None:
        """A seat is sold only on a type of device where its model has been measured."""
        entry, devices = self._state[WAITING].get(need.key), (status.device for status in self._statuses(rental))
        if entry and entry.terms.request.seat and (gpu := next((one for one in devices if one.kind != "cpu"), None)):
            place = gpu.type if self._actual.is_trusted(gpu.node) else gpu.node
            self._context.cluster.to_profile[need.model] = place, self._now + _TO_PROFILE

    def _terms(self, rent: RentConfig, flavor: FlavorConfig, need: GpuNeed) -> RentalBegun:
        settings, timeout_at = rent.model_dump(mode="json"), self._now + rent.timeout
        return RentalBegun(
            host="",
            flavor=flavor.name,
            gpus=flavor.gpus,
            hour_nanos=to_nanos(flavor.hour_price),
            why=need.why,
            join_by=self._now + rent.join_within,
            serves_until=timeout_at - self._target.drain_timeout - _TO_LEAVE,
            timeout_at=timeout_at,
            flavor_key=stable_hash(settings, flavor.name),
            # It names the tenant and not the entry, or a tenant could waste a machine with each new entry.
            need_key=stable_hash(settings, need.tenant, self._target.models[need.model].model_dump(mode="json")),
        )

    def _refusal(self, need: GpuNeed, terms: RentalBegun) -> str | None:
        now, entry = self._now, self._state[WAITING].get(need.key)
        if entry and entry.waits_until < terms.join_by:
            return "It would lapse within rent.join_within."
        if need.until and need.until < terms.join_by and not entry:
            return "It would end within rent.join_within."
        earliest_end = terms.join_by + (entry.terms.notice + entry.terms.request.duration if entry else timedelta(0))
        if max(need.until or now, earliest_end) > terms.serves_until:
            return "It would not end within rent.timeout."
        return None

    def _unused_gpus(self, rental: Rental) -> int:
        if rental.ending or rental.host in self._state[DRAINS]:
            return 0
        taken = {device for booking in self._state[Calendar].bookings_on(rental.devices) for device in booking.devices}
        for engine in self._engines(rental):
            is_kept = engine.state == "ready" and engine.spec.model.min_replicas
            if is_kept or self._is_running(engine) or self._is_needed(engine):
                taken.update(device.id for device in engine.spec.devices if device.kind != "cpu")
        return rental.terms.gpus - len(taken)

    # Ending

    def _worked_at(self, rental: Rental) -> datetime:
        """Goes by the gateways' idle times, since a running request may be only one of Slotbook's own checks."""
        engines, now = self._engines(rental), self._now
        is_fetching = any(c.fetching and not c.error for c in self._actual.caches.get(rental.host, {}).values())
        is_booked = rental.host in self._awaited or self._state[Calendar].bookings_on(rental.devices)
        if is_fetching or is_booked or any(map(self._is_needed, engines)):
            return now
        loads = (load for engine in engines if engine.state == "ready" and (load := self._target.load_of(engine)))
        served_at = (now - timedelta(seconds=load.idle_s) for load in loads if load.idle_s)
        return max([self._timers.worked_at.get(rental.host, now), *served_at])

    def _is_busy(self, rental: Rental) -> bool:
        return any(map(self._is_running, self._engines(rental)))

    def _is_running(self, engine: EngineStatus) -> bool:
        load = self._target.load_of(engine)
        return engine.state == "loading" or bool(load and load.running)

    def _is_needed(self, engine: EngineStatus) -> bool:
        """Says whether the engine's model cannot do without it, even while no request runs."""
        model = self._target.models.get(engine.spec.model.name)
        if not model or engine.state != "ready" or self._target.failure_of(engine):
            return False
        if self._actual.is_trusted(engine.spec.devices[0].node):
            least = max(model.written_min_replicas, model.name in self._target.batch_backlog_s)
        else:
            least = model.name in self._target.opted_in_backlog_s
        return least > 0 and self._places_of_our_own(model) < least

    def _places_of_our_own(self, model: ModelConfig) -> int:
        """Counts the replicas that the model has, or could have on empty devices, without any rented machine."""
        actual, target, count = self._actual, self._target, devices_needed(model)
        usable = actual.devices_for(model, in_service=True)
        own = {d.id: d for d in usable if d.node not in target.rented and actual.is_trusted(d.node)}
        engines = (e for e in actual.engines if e.spec.model.name == model.name and not target.failure_of(e))
        taken = target.blocked.union(
            *(e.spec.device_ids for e in actual.engines), *(b.devices for b in target.bookings)
        )
        empty = Counter(d.node for d in own.values() if d.id not in taken and can_run(model, d, actual))
        return sum(e.spec.device_ids[0] in own for e in engines) + sum(free // count for free in empty.values())

    def _is_empty(self, rental: Rental) -> bool:
        if any(booking.is_active for booking in self._state[Calendar].bookings_on(rental.devices)):
            return False
        engines = self._engines(rental)
        if self._target.has_driver and self._answers(rental):
            return not engines
        return not any(load.running for load in map(self._target.load_of, engines) if load)

    def _answers(self, rental: Rental) -> bool:
        return any(status.state == "ready" for status in self._statuses(rental))

    def _engines(self, rental: Rental) -> list[EngineStatus]:
        return [engine for status in self._statuses(rental) for engine in status.engines]

    def _statuses(self, rental: Rental) -> list[DeviceStatus]:
        return [status for status in map(self._actual.by_id.get, rental.devices) if status]
