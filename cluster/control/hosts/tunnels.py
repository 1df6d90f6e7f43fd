"""The ledger stands between the gateways that hold hosts' tunnels and the driver, which no gateway can reach.

None of this is in the log. After a restart the gateways have their tunnels admitted again, and send the last reports.
"""

import asyncio
import logging
import pickle
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from cluster.booking.calendar import Calendar
from cluster.common import files
from cluster.common.build import encode
from cluster.common.errors import Conflict, Invalid, NotFound, Refusal, Unavailable, explain
from cluster.common.event_loop import within
from cluster.common.ids import new_id
from cluster.config.models import ModelConfig
from cluster.control.bookings.records import LIVE_BOOKINGS
from cluster.control.common.service import LEDGER, Cached, ServiceContext
from cluster.control.hosts import reports
from cluster.control.hosts.decisions import host_with_token, remove_host, spend_token
from cluster.control.hosts.earnings.service import OwnerStatements
from cluster.control.hosts.engines import AskedEngines, engines_in
from cluster.control.hosts.records import HOSTS, Host
from cluster.protocol.actual_state import SILENT_FOR_S
from cluster.protocol.engines import DeviceStatus
from cluster.protocol.host_models import for_host, without_adapters
from cluster.protocol.host_news import FleetNews, HostNews, TunnelState
from cluster.protocol.host_offer import HostBooking
from cluster.protocol.hosts import Admission, HostCall, HostReport, TunnelNews
from cluster.protocol.models import cache_key
from cluster.protocol.reconcile import AWAITED_FOR_S

logger = logging.getLogger(__name__)
_POLL_S = 30
_HEARD_AGAIN_WITHIN_S = 15
"""The streams of a tunnel that a restarted ledger has yet to hear of are taken to go on for this long."""
_ANSWERED_WITHIN_S = 20
_MOST_CALLS = 1024
_MOST_BOOKINGS = 256

OnAnswer = Callable[[str | None], None]


@dataclass
class _Tunnel:
    id: str
    gateway: str
    machine_sha256: str
    has_reported: bool = False
    report_number: int = 0
    bookings: tuple[HostBooking, ...] = ()
    bookings_version: int | None = None
    waiting: list[HostCall] = field(default_factory=list)
    unanswered: dict[str, tuple[HostCall, OnAnswer]] = field(default_factory=dict)
    statements: OwnerStatements = field(default_factory=OwnerStatements)
    has_news: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass
class _Contact:
    """What the ledger knows of one host, which outlasts each of its tunnels."""

    host: Host
    asked: AskedEngines
    heard_at: datetime
    tunnel: _Tunnel | None = None
    claimed: HostReport | None = None
    believed: HostReport | None = None
    version: int = 0
    saved: object = None
    fault: str | None = None
    changes: reports.ChangeBudget = field(default_factory=reports.ChangeBudget)
    fetches: dict[str, datetime] = field(default_factory=dict)
    """Maps the cache key of each model that it is to fetch to when it was first asked, until an engine is started."""


class Tunnels:
    def __init__(self, context: ServiceContext, folder: Path) -> None:
        self._context, self._folder = context, folder
        self._epoch, self._version = context.gateways.epoch, 0
        self._contacts: dict[str, _Contact] = {}
        self._by_tunnel: dict[str, _Contact] = {}
        self._answers: dict[str, tuple[int, str | None]] = {}
        """Each answer is kept, with its version, until the driver has seen that."""
        self._models = Cached[dict[str, ModelConfig]]()
        self._followed: int | None = None

    @property
    def faults(self) -> Iterator[str]:
        return (contact.fault for contact in self._contacts.values() if contact.fault)

    # The gateways call these.

    async def admit(self, token_sha256: str, machine_sha256: str, gateway: str) -> Admission:
        """Admits a host's tunnel. It replaces any earlier one of the same machine, which may not have noticed a cut."""
        context = self._context
        if host_with_token(context.state, token_sha256, machine_sha256).is_single_use:
            await context.commit(LEDGER, lambda state, now: spend_token(state, token_sha256, machine_sha256))
        self.follow_records()
        contact = self._contacts[host_with_token(context.state, token_sha256, machine_sha256).name]
        if (other := contact.tunnel) and other.machine_sha256 != machine_sha256 and other.gateway in self._gateways():
            message = f"Another machine is connected as {contact.host.name}. Each machine needs a token of its own."
            raise Conflict("host_connected", message)
        self._close(contact)
        contact.tunnel = tunnel = _Tunnel(new_id(self._epoch), gateway, machine_sha256)
        self._by_tunnel[tunnel.id] = contact
        self._follow_bookings(tunnel, reports.seen_devices(context.state, contact.host.name))
        tunnel.has_news.set()
        return Admission(tunnel.id, contact.host.terms, context.clock())

    async def require_token(self, token_sha256: str, machine_sha256: str) -> None:
        """Refuses a token that has been revoked, for a tunnel that takes no more calls and so would not hear of it."""
        host_with_token(self._context.state, token_sha256, machine_sha256)

    async def report(self, tunnel_id: str, report: HostReport, number: int = 0) -> None:
        """Takes a host's report, unless its number shows it to be late. One that cannot be true closes the tunnel."""
        (contact, tunnel), context = self._find(tunnel_id), self._context
        if number < tunnel.report_number:
            return
        tunnel.report_number = number
        name, devices = contact.host.name, [status.device for status in report.devices]
        try:
            reports.require_well_formed(report)
            if not tunnel.has_reported or not contact.claimed or devices != [s.device for s in contact.claimed.devices]:
                reports.require_own_devices(name, report, context.state, self._devices_besides(contact))
                tunnel.bookings_version = contact.believed = None  # The driver may have dropped the last report.
            contact.changes.spend(report, context.clock())
        except Invalid as refusal:
            contact.fault = f"The host {name} is not used. {refusal}"
            self._close(contact)
            raise
        contact.asked.follow(report, context.clock(), is_first=not tunnel.has_reported)
        contact.claimed, contact.heard_at, contact.fault, tunnel.has_reported = report, context.clock(), None, True
        self._believe(contact)
        self._follow_bookings(tunnel, report.devices)
        stopping = {call.arguments[0] for call, _ in tunnel.unanswered.values() if call.method == "stop"}
        for spec in (engine.spec for engine in engines_in(report)):
            if spec.id not in contact.asked and spec.id not in stopping and spec.devices[0] in devices:
                self._send(HostCall(new_id("call"), name, spec.devices[0].id, "stop", (spec.id,)), lambda error: None)

    async def calls(self, tunnel_id: str, received: Container[str] = ()) -> TunnelNews:
        """Answers a gateway's long poll with the calls that wait, or with none if none comes for a while.

        A call waits until a poll names it as `received`, since an answer may be lost on its way.
        """
        _, tunnel = self._find(tunnel_id)
        tunnel.waiting = [call for call in tunnel.waiting if call.id not in received]
        if not tunnel.waiting:
            with suppress(TimeoutError):
                await within(_POLL_S, tunnel.has_news.wait())
        contact, _ = self._find(tunnel_id)
        tunnel.has_news.clear()
        statement = tunnel.statements.changed(self._context.state, contact.host.id, self._context.clock())
        return TunnelNews(tuple(tunnel.waiting), contact.host.terms, self._context.clock(), tunnel.bookings, statement)

    async def answer(self, tunnel_id: str, call_id: str, error: str | None) -> None:
        contact, tunnel = self._find(tunnel_id)
        if call_id in tunnel.unanswered:
            call, on_answer = tunnel.unanswered.pop(call_id)
            error = None if error is None else f"On the host {call.host}: {reports.text_of(error)}"
            if error and call.method == "start":
                contact.asked.fail(call.arguments[0].id, error, self._context.clock())
                self._believe(contact)
            on_answer(error)

    async def closed(self, tunnel_id: str) -> None:
        """Notes that a tunnel has ended, and removes a host that has left for good."""
        if contact := self._by_tunnel.get(tunnel_id):
            self._close(contact)
            if (report := contact.claimed) and report.offer.state == "leaving" and not any(engines_in(report)):
                with suppress(Unavailable, NotFound):  # The ledger's faults say why, or the operator came first.
                    name = contact.host.name
                    await self._context.commit(LEDGER, lambda state, now: remove_host(state, name, has_left=True))

    async def call(self, host: str, device: str | None, method: str, *arguments: Any) -> None:
        """Makes one call that the operator has asked for, and waits for its answer."""
        answered: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self._send(HostCall(new_id("call"), host, device, method, arguments), answered.set_result)
        await asyncio.wait([answered], timeout=_ANSWERED_WITHIN_S)
        if error := answered.result() if answered.done() else f"The host {host} does not answer.":
            raise Unavailable("node_unreachable", error)

    async def tell(self, hosts: Iterable[str], method: str, *arguments: Any) -> None:
        """Calls the caches of these hosts for the operator, and waits for none. Their reports show how it goes."""
        for host in hosts:
            self._send(HostCall(new_id("call"), host, None, method, arguments), lambda error: None)

    async def pull(self, hosts: Iterable[str], model: ModelConfig) -> None:
        """Has these hosts fetch a model, and tells each no more of it than the driver would."""
        target, actual = self._context.target_state(), self._context.cluster.require_actual()
        is_shared = model.name in target.opted_in_models and actual.is_cleared(model)
        for name in target.hosts.keys() & hosts:
            if (trusted := target.hosts[name].trusted) or is_shared:
                await self.tell([name], "pull", for_host(model if trusted else without_adapters(model)))

    # The driver calls this.

    async def exchange(self, calls: Sequence[HostCall], seen: tuple[str, int] | None) -> FleetNews:
        """Passes the driver's calls on, and returns the news of every host, which shows the engines that they start."""
        self.follow_records()
        for call in calls:
            self._send(call, partial(self._keep_answer, call.id))
        since = seen[1] if seen and seen[0] == self._epoch else -1
        now, gateways = self._context.clock(), self._gateways()
        hosts = {name: self._news(contact, gateways, since, now) for name, contact in self._contacts.items()}
        self._answers = {call: answer for call, answer in self._answers.items() if answer[0] > since}
        answers = {call: error for call, (_, error) in self._answers.items()}
        return FleetNews((self._epoch, self._version), hosts, answers)

    # The ledger calls this after each change.

    def follow_records(self) -> None:
        """Cuts the tunnels of hosts that were removed or given a new token, and passes on a change of terms."""
        hosts = self._context.state[HOSTS]
        if hosts.version == self._followed:
            return
        self._followed = hosts.version
        for name, contact in list(self._contacts.items()):
            earlier, host = contact.host, hosts.get(name)
            if not host or (host.id, host.sha256) != (earlier.id, earlier.sha256):
                self._close(contact)
            if not host or host.id != earlier.id:
                del self._contacts[name]
                with suppress(OSError):
                    (self._folder / earlier.id).unlink()
            elif host != earlier:
                contact.host = host
                self._believe(contact)
                if contact.tunnel:
                    contact.tunnel.has_news.set()
        for name in hosts.keys() - self._contacts.keys():
            self._contacts[name] = _Contact(hosts[name], self._load(hosts[name]), self._context.clock())

    def _devices_besides(self, contact: _Contact) -> set[str]:
        claimed = [c.claimed for c in self._contacts.values() if c.claimed and c is not contact]
        statuses = (status for one in (*claimed, self._context.cluster.actual) if one for status in one.devices)
        return {status.device.id for status in statuses if status.device.node != contact.host.name}

    def _gateways(self) -> dict[str, str | None]:
        """Maps each gateway that the ledger has lately heard from to its node."""
        return {beat.gateway: beat.node for beat in self._context.gateways.live(self._context.clock())}

    def _find(self, tunnel_id: str) -> tuple[_Contact, _Tunnel]:
        if (contact := self._by_tunnel.get(tunnel_id)) and contact.tunnel:
            return contact, contact.tunnel
        if tunnel_id.startswith(self._epoch):
            raise Conflict("tunnel_closed", "This tunnel was closed: its token was revoked, or another replaced it.")
        raise NotFound("tunnel_unknown", "The ledger has restarted, and must admit this tunnel again.")

    def _close(self, contact: _Contact) -> None:
        if tunnel := contact.tunnel:
            contact.tunnel = None
            del self._by_tunnel[tunnel.id]
            tunnel.has_news.set()
            for _, on_answer in tunnel.unanswered.values():
                on_answer(f"The host {contact.host.name} was cut off.")

    def _keep_answer(self, call_id: str, error: str | None) -> None:
        self._version += 1
        self._answers[call_id] = self._version, error

    def _send(self, call: HostCall, on_answer: OnAnswer) -> None:
        try:
            tunnel = self._note(call)
        except Refusal as refusal:
            on_answer(refusal.message)
        else:
            tunnel.waiting.append(call)
            tunnel.unanswered[call.id] = call, on_answer
            tunnel.has_news.set()

    def _note(self, call: HostCall) -> _Tunnel:
        """Notes what a call does to the host's engines, and returns the tunnel for it."""
        contact = self._contacts.get(call.host)
        if not (contact and contact.claimed and (tunnel := contact.tunnel) and tunnel.has_reported):
            raise Unavailable("node_unreachable", f"The host {call.host} is not connected.")
        if len(tunnel.unanswered) >= _MOST_CALLS:
            raise Unavailable("node_unreachable", f"The host {call.host} owes {_MOST_CALLS} answers already.")
        match call.method, call.arguments:
            case "start", (spec,):
                contact.asked.start(spec, contact.claimed, self._context.clock())
                contact.fetches.pop(cache_key(spec.model), None)
            case "fetch", (model,):
                contact.fetches.setdefault(cache_key(model), self._context.clock())
            case "restart", (engine_id, generation):
                contact.asked.restart(engine_id, generation, self._context.clock())
            case "set_loras", (engine_id, model):
                contact.asked.set_loras(engine_id, model)
            case "stop", (engine_id,):
                contact.asked.stop(engine_id)
            case _:
                return tunnel
        self._believe(contact)
        return tunnel

    def _news(self, contact: _Contact, gateways: dict[str, str | None], since: int, now: datetime) -> HostNews:
        terms, tunnel = contact.host.terms, contact.tunnel
        node = gateways.get(tunnel.gateway) if tunnel and tunnel.has_reported else None
        if node and tunnel and contact.claimed:
            contact.heard_at = now
            self._follow_bookings(tunnel, contact.claimed.devices)
            if contact.asked.fail_overdue(now):
                self._believe(contact)
        silent_s = (now - contact.heard_at).total_seconds()
        report = contact.believed if contact.version > since else None
        state: TunnelState = "open" if node else "silent" if tunnel and tunnel.has_reported else "closed"
        if not contact.claimed:
            state = "silent" if silent_s < _HEARD_AGAIN_WITHIN_S else "closed"
        if silent_s >= (SILENT_FOR_S if contact.claimed else AWAITED_FOR_S):
            state = "lost"
            if tunnel and tunnel.has_reported:
                self._close(contact)
        awaited = reports.seen_devices(self._context.state, terms.name) if since < 0 and not report else ()
        return HostNews(terms, state, node, silent_s, report, awaited if self._bookings_on(awaited) else ())

    def _follow_bookings(self, tunnel: _Tunnel, devices: Sequence[DeviceStatus]) -> None:
        if tunnel.bookings_version != (version := self._context.state[LIVE_BOOKINGS].version):
            bookings, tunnel.bookings_version = self._bookings_on(devices), version
            if bookings != tunnel.bookings:
                tunnel.bookings = bookings
                tunnel.has_news.set()

    def _bookings_on(self, statuses: Sequence[DeviceStatus]) -> tuple[HostBooking, ...]:
        found = self._context.state[Calendar].bookings_on(tuple(status.device.id for status in statuses))
        soonest = sorted(found, key=lambda booking: booking.taken_at)[:_MOST_BOOKINGS]
        return tuple(HostBooking(b.id, b.model, b.devices, b.taken_at, b.end) for b in soonest)

    def _believe(self, contact: _Contact) -> None:
        if not contact.claimed:
            return
        models = self._context.models
        by_key = self._models.get((id(models), models), lambda: {cache_key(m): m for m in models.values()})
        believed = reports.believed(
            contact.claimed, contact.host.terms, contact.asked, by_key, contact.fetches, self._context.clock()
        )
        if believed != contact.believed:
            self._version += 1
            contact.believed, contact.version = believed, self._version
        self._save(contact)

    def _save(self, contact: _Contact) -> None:
        """Keeps the engines in a file, so that they outlast a restart. Without it they are only loaded again."""
        if (kept := [(name, one.created_at, one.loras) for name, one in contact.asked.items()]) != contact.saved:
            contact.saved = kept
            try:
                files.replace(self._folder / contact.host.id, encode(dict(contact.asked), for_any_build=True))
            except OSError as error:
                logger.error("The ledger could not note what runs on %s. %s", contact.host.name, explain(error))

    def _load(self, host: Host) -> AskedEngines:
        """Only the ledger writes these files, in its private folder. A damaged one must not keep it from starting."""
        with suppress(Exception):
            return AskedEngines(pickle.loads((self._folder / host.id).read_bytes()))
        return AskedEngines()
