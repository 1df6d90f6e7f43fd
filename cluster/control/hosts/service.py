"""The operator adds, shows, changes and removes hosts here."""

from datetime import datetime
from functools import partial

from cluster.control.common.confirmations import Planned, confirmed
from cluster.control.common.service import Service
from cluster.control.hosts import decisions
from cluster.control.hosts.decisions import DEFAULT_SHARE_PERCENT, find_host
from cluster.control.hosts.records import HostReinstated, HostTokenSet
from cluster.control.hosts.views import HostView, HostWithToken, host_views
from cluster.control.nodes import DrainPreview, preview_of_drain
from cluster.ledger.state import Events, LedgerState
from cluster.protocol.actual_state import ActualState
from cluster.protocol.callers import Caller, ChangeContext, sha256
from cluster.protocol.hosts import HostToken


class HostService(Service):
    async def token_for(self, name: str) -> HostToken:
        """Makes a token, which opens nothing until its hash is recorded."""
        return HostToken.new(name, await self.context.certificates.sha256())

    async def add(
        self,
        origin: ChangeContext,
        name: str,
        *,
        trusted: bool = False,
        share_percent: int = DEFAULT_SHARE_PERCENT,
        gpu_type: str = "",
    ) -> HostWithToken:
        token = await self.token_for(name)

        def decide(state: LedgerState, now: datetime) -> Events:
            return decisions.add_host(
                state, name, sha256(token.secret), trusted=trusted, share_percent=share_percent, gpu_type=gpu_type
            )

        await self.context.change(origin, name, decide)
        return await self._with_token(token)

    async def replace_token(self, origin: ChangeContext, name: str) -> HostWithToken:
        token = await self.token_for(name)

        def decide(state: LedgerState, now: datetime) -> Events:
            yield HostTokenSet(host=find_host(state, name).name, sha256=sha256(token.secret))

        await self.context.change(origin, name, decide)
        return await self._with_token(token)

    async def change(
        self,
        origin: ChangeContext,
        name: str,
        trusted: bool | None = None,
        share_percent: int | None = None,
        gpu_type: str | None = None,
    ) -> HostView:
        await self.context.change(
            origin, name, lambda state, now: decisions.change_host(state, name, trusted, share_percent, gpu_type)
        )
        return await self.get(name)

    async def reinstate(self, origin: ChangeContext, name: str) -> HostView:
        def decide(state: LedgerState, now: datetime) -> Events:
            if find_host(state, name).fault:
                yield HostReinstated(host=name)

        await self.context.change(origin, name, decide)
        return await self.get(name)

    async def all(self) -> list[HostView]:
        return self._views()

    async def get(self, name: str) -> HostView:
        return self._views(find_host(self.state, name).name)[0]

    async def preview_removal(self, caller: Caller, name: str) -> DrainPreview:
        return self._preview(caller, partial(self._remove, name))

    async def remove(self, origin: ChangeContext, name: str, confirmation: str | None = None) -> None:
        await self.context.change(origin, name, confirmed(partial(self._remove, name), confirmation))

    def _views(self, only: str | None = None) -> list[HostView]:
        return host_views(self.state, self.context.cluster.actual or ActualState(), self.context.snapshot.routes, only)

    def _remove(self, name: str, state: LedgerState, now: datetime) -> Planned[DrainPreview]:
        find_host(state, name)
        preview = preview_of_drain(state, self.context.offers(), name, now, is_gone=True)
        yield from decisions.remove_host(state, name)
        return preview

    async def _with_token(self, token: HostToken) -> HostWithToken:
        is_recorded = find_host(self.state, token.name).sha256 == sha256(token.secret)
        return HostWithToken(**dict(await self.get(token.name)), token=str(token) if is_recorded else None)
