"""Gateways spend from leases on balances and budgets, so that a warm request never waits for the ledger."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress

from cluster.common.event_loop import within
from cluster.control.common.gateways import GatewayRegistry
from cluster.control.keys.budgets import funds_left
from cluster.control.snapshots.publisher import Publisher
from cluster.ledger.state import LedgerState
from cluster.ledger.writer import Writer
from cluster.protocol.callers import QuotaKey

_FIRST_HEARTBEAT_WITHIN_S = 15


class LeaseManager:
    """The lease manager grants leases, and recalls the idle ones when someone else needs the money."""

    def __init__(
        self,
        state: LedgerState,
        writer: Writer,
        gateways: GatewayRegistry,
        publisher: Publisher,
        publish: Callable[[], None],
    ) -> None:
        self._state, self._writer, self._gateways = state, writer, gateways
        self._publisher, self._publish = publisher, publish
        self.known = asyncio.Event()
        """This is set once the ledger knows what every gateway holds. After a restart it must hear from them first."""
        self.recalls: Counter[str] = Counter()
        """This counts the recalls under way for each tenant. The snapshot names those tenants."""

    async def until_known(self, within_s: float = _FIRST_HEARTBEAT_WITHIN_S) -> bool:
        with suppress(TimeoutError):
            await within(within_s, self.known.wait())
        return self.known.is_set()

    @asynccontextmanager
    async def recalled(self, *tenants: str, besides: str | None = None) -> AsyncIterator[None]:
        """Has the gateways give back their idle leases of these tenants' money, for the length of the block."""
        self.recalls.update(tenants)
        try:
            self._publish()
            await self._publisher.until_known(besides=besides)
            yield
        finally:
            self.recalls.subtract(tenants)
            self._publish()

    async def grant(self, gateway: str, wanted: Mapping[QuotaKey, int]) -> dict[QuotaKey, int]:
        """Leases a gateway as much as it can of what it wants.

        All that is short is recalled at once, because each recall may wait for a gateway that has just died.
        """
        granted = {quota: await self._grant_one(gateway, quota, nanos) for quota, nanos in wanted.items()}
        if short := [t for t in wanted if granted[t] < wanted[t] and self._gateways.leased(t, besides=gateway)]:
            async with self.recalled(*{quota.tenant for quota in short}, besides=gateway):
                for quota in short:
                    granted[quota] += await self._grant_one(gateway, quota, wanted[quota] - granted[quota])
        return granted

    async def _grant_one(self, gateway: str, quota: QuotaKey, nanos: int) -> int:
        async with self._writer.lock:
            if self._writer.fault:  # The write that failed may yet turn out to have spent this money.
                return 0
            left, sparingly = funds_left(self._state, quota), self.recalls[quota.tenant] > 0
            return nanos if left is None else self._gateways.grant(gateway, quota, nanos, left, sparingly=sparingly)
