"""The reconciler's clients of hosts' owners and caches.

Their calls and reports all travel in one call to the ledger at each step, so no host can hold up a step.
"""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from cluster.common.errors import Unavailable
from cluster.common.ids import new_id
from cluster.protocol.actual_state import ActualState
from cluster.protocol.engines import DeviceStatus
from cluster.protocol.host_news import FleetNews, HostNews
from cluster.protocol.hosts import HostCall, HostReport

_CUT_OFF = "Its host is cut off."


class TunnelsClient(Protocol):
    async def exchange(self, calls: Sequence[HostCall], seen: tuple[str, int] | None, /) -> FleetNews: ...


class _Proxy:
    """Makes a host's owner or cache look like the actor."""

    def __init__(self, call: Callable[..., Coroutine[Any, Any, None]]) -> None:
        self._call = call

    def __getattr__(self, method: str) -> Callable[..., Coroutine[Any, Any, None]]:
        return partial(self._call, method)


class HostClients:
    def __init__(self, tunnels: TunnelsClient) -> None:
        self._tunnels = tunnels
        self._news = FleetNews(("", 0))
        self._reports: dict[str, HostReport] = {}
        self._unsent: list[HostCall] = []
        self._unanswered: dict[str, asyncio.Future[str | None]] = {}

    def is_away(self, node: str) -> bool:
        """Says whether the node is a host that no call would reach."""
        return node in self._news.hosts and self._news.hosts[node].state != "open"

    def proxy(self, host: str, device: str | None = None) -> object:
        """Returns the owner of a host's device, or else the host's cache."""
        return _Proxy(partial(self._call, host, device))

    async def added_to(self, own: ActualState, earlier: ActualState) -> ActualState:
        """Sends the calls that wait, and returns the state of the cluster's `own` nodes together with the hosts'.

        A host that is cut off keeps its last report, with its devices unreachable, until the ledger gives it up.
        """
        await self._exchange()
        devices, caches, silent_s = list(own.devices), dict(own.caches), dict(own.silent_s)
        offers, tunnels, hosts = {}, {}, self._news.hosts
        self._reports = {name: report for name, report in self._reports.items() if name in hosts}
        for name, news in sorted(hosts.items()):
            report = news.report or self._reports.get(name) or _left_in(earlier, name) or HostReport(news.awaited)
            # A ledger that restarts does not know that the host was lost, and must not bring its engines back.
            self._reports[name] = report = HostReport() if news.state == "lost" else report
            if not report.devices or name in own.caches:
                continue
            devices += _statuses(report, news)
            caches[name], offers[name] = report.cache, report.offer
            if news.state != "open":
                silent_s |= {status.device.id: news.silent_s for status in report.devices}
            if node := news.node or (earlier.tunnels.get(name) if news.state == "silent" else None):
                tunnels[name] = node
        terms = {name: news.terms for name, news in hosts.items() if name not in own.caches}
        lost = frozenset(name for name, news in hosts.items() if news.state == "lost")
        return ActualState(tuple(devices), caches, silent_s, terms, tunnels, offers, lost) if hosts else own

    async def _exchange(self) -> None:
        calls, self._unsent, seen = self._unsent, [], self._news.version
        try:
            self._news = await self._tunnels.exchange(calls, seen)
        except BaseException:  # The calls may not have arrived.
            self._fail(call.id for call in calls)
            raise
        if self._news.version[0] != seen[0]:
            newer = {call.id for call in (*calls, *self._unsent)}
            self._fail([call_id for call_id in self._unanswered if call_id not in newer])
        for call_id, error in self._news.answers.items():
            self._answer(call_id, error)

    def _fail(self, call_ids: Iterable[str]) -> None:
        for call_id in call_ids:
            self._answer(call_id, "The ledger did not pass the call on.")

    def _answer(self, call_id: str, error: str | None) -> None:
        if (answered := self._unanswered.pop(call_id, None)) and not answered.done():
            answered.set_result(error)

    async def _call(self, host: str, device: str | None, method: str, *arguments: object) -> None:
        self._unsent.append(call := HostCall(new_id("call"), host, device, method, arguments))
        self._unanswered[call.id] = asyncio.get_running_loop().create_future()
        if error := await self._unanswered[call.id]:
            raise Unavailable("node_unreachable", error)


def _left_in(earlier: ActualState, name: str) -> HostReport | None:
    """Returns a host's report as an earlier driver last saw it."""
    if name not in earlier.offers:
        return None
    devices = tuple(status for status in earlier.devices if status.device.node == name)
    return HostReport(devices, earlier.caches[name], earlier.offers[name])


def _statuses(report: HostReport, news: HostNews) -> Sequence[DeviceStatus]:
    if news.state == "open":
        return report.devices
    return [replace(status, state="unreachable", cause=_CUT_OFF) for status in report.devices]
