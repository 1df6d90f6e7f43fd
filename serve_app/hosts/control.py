"""Stands between one host and the ledger, for as long as the host's tunnel is open."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import count
from typing import TypeVar

from cluster.common.errors import NotFound, Refusal, Unavailable
from cluster.common.event_loop import within
from cluster.control.plane.actor import Ledger
from cluster.protocol.hosts import Admission, HostReport, TunnelNews
from cluster.tunnel.messages import ORDERS, UPDATE, Orders, Update
from cluster.tunnel.multiplexer import Stream
from cluster.tunnel.values import read_sized

T = TypeVar("T")

_RETRY_AFTER_S = 0.5
_CLOSE_WITHIN_S = 1
_UPDATE_AT_MOST_EVERY_S = 0.05
_REST_FACTOR = 20
"""After an update, the next waits for this many times as long as it took to decode, however large a host makes them."""


class ControlRelay:
    """Passes calls down and reports up. The tunnel outlives a restart of the ledger, so that its streams go on."""

    def __init__(self, ledger: Ledger, admission: Admission, admit: Callable[[], Awaitable[Admission]]) -> None:
        self._ledger, self.admission, self._admit = ledger, admission, admit
        self._admitting = asyncio.Lock()
        self._report_numbers = count()
        self._last_report: tuple[HostReport, int] | None = None
        self._received: frozenset[str] = frozenset()
        self._unanswered: set[str] = set()

    async def pass_calls_down(self, stream: Stream) -> None:
        while True:
            for orders in Orders.of(await self.next_news()):
                await ORDERS.write(stream, orders)

    async def pass_updates_up(self, stream: Stream) -> None:
        while True:
            data, began_s = await read_sized(stream), time.thread_time()
            update, took_s = UPDATE.decode(data), time.thread_time() - began_s
            await self.pass_up(update)
            await asyncio.sleep(max(_UPDATE_AT_MOST_EVERY_S, _REST_FACTOR * took_s))

    async def next_news(self) -> TunnelNews:
        news: TunnelNews = await self._ask(self._ledger.tunnels.calls, self._received)
        self._received = frozenset(call.id for call in news.calls)
        self._unanswered |= self._received
        return news

    async def pass_up(self, update: Update) -> None:
        if update.report:
            self._last_report = update.report, next(self._report_numbers)
            await self._ask(self._ledger.tunnels.report, *self._last_report)
        for call, error in update.answers.items():
            if call in self._unanswered:
                self._unanswered.remove(call)
                await self._ask(self._ledger.tunnels.answer, call, error)

    async def close(self) -> None:
        """Tells the ledger that the tunnel takes no more calls."""
        with suppress(Refusal, TimeoutError):
            await within(_CLOSE_WITHIN_S, self._ledger.tunnels.closed(self.admission.tunnel))

    async def _ask(self, method: Callable[..., Awaitable[T]], *arguments: object) -> T:
        """Calls the ledger about this tunnel, and waits for it if it is away."""
        while True:
            try:
                try:
                    return await method((admission := self.admission).tunnel, *arguments)
                except NotFound:
                    await self._admit_again(admission)
            except (Unavailable, NotFound):
                await asyncio.sleep(_RETRY_AFTER_S)

    async def _admit_again(self, forgotten: Admission) -> None:
        async with self._admitting:
            if self.admission is forgotten:
                admission = await self._admit()
                if self._last_report:
                    await self._ledger.tunnels.report(admission.tunnel, *self._last_report)
                self.admission = admission
