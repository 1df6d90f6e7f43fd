"""Nodes and devices, their maintenance, and models."""

import asyncio
from collections.abc import Generator
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial

from cluster.common.ids import new_id
from cluster.config.models import ModelConfig
from cluster.ledger.decisions import catalog, drains, maintenance
from cluster.ledger.decisions.bookings import start_of
from cluster.ledger.decisions.confirmations import confirmed, rehearse
from cluster.ledger.desks.desk import Desk
from cluster.ledger.records import BookingMoved, Event
from cluster.ledger.state import LedgerState
from cluster.ledger.views import fleet as views
from cluster.ledger.views.maintenance import (
    DrainPreview,
    MaintenancePreview,
    MaintenanceView,
    drain_preview,
    maintenance_preview,
    maintenance_view,
)
from cluster.ledger.views.nodes import NodeView, node_views
from cluster.ledger.writer import Decide
from cluster.protocol.booking import DeviceBlock
from cluster.protocol.callers import Caller, ChangeContext
from cluster.protocol.reconcile import ActualState

_OBSERVED_WITHIN_S = 5


class FleetDesk(Desk):
    async def devices(self) -> list[views.DeviceView]:
        fleet = self._fleet()
        return list(map(fleet.device, fleet.observed.devices))

    async def nodes(self) -> list[NodeView]:
        observed = self._require_observed()
        scales = self._config.cluster.autoscale is not None
        return [] if self._publisher.snapshot.read_only else node_views(self._books, observed, come_and_go=scales)

    async def node(self, name: str) -> NodeView:
        if found := next((node for node in await self.nodes() if node.name == name), None):
            return found
        raise drains.no_such_node(name)

    async def preview_drain(self, caller: Caller, node: str) -> DrainPreview:
        return rehearse(partial(self._drain, node), self._books, self._clock(), caller.key)

    async def set_drained(
        self, ask: ChangeContext, node: str, confirmation: str | None = None, *, drained: bool
    ) -> None:
        begin = confirmed(partial(self._drain, node), confirmation)
        await self._change(ask, node, begin if drained else lambda books, now: drains.undo(books, node))

    async def models(self) -> list[views.ModelView]:
        return list(map(self._fleet().model, self._catalog.models.values()))

    async def faults(self) -> list[str]:
        """What is wrong that belongs to no device or engine."""
        return list(self._desired().faults)

    async def ray_dashboard(self) -> str | None:
        return self._boot.dashboard

    async def model_config(self, name: str) -> ModelConfig:
        return self._catalog.find(name)

    async def observed(self) -> ActualState:
        return self._require_observed()

    async def until_observed(self) -> None:
        """Until what has just happened shows in the views. The look under way may have begun before it."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_OBSERVED_WITHIN_S):
                for _ in range(2):
                    self._looked.clear()
                    await self._looked.wait()

    async def block(
        self,
        ask: ChangeContext,
        devices: tuple[str, ...],
        start: datetime | None,
        duration: timedelta,
        reason: str | None,
        confirmation: str | None = None,
        *,
        dry_run: bool = False,
    ) -> MaintenanceView:
        name, moved = new_id("mnt"), list[str]()

        def plan(books: LedgerState, now: datetime) -> Generator[Event, None, MaintenancePreview]:
            wanted = DeviceBlock(name, devices, begins := start_of(start, now), begins + duration, reason)
            moved.clear()
            for event in maintenance.block(books, self._market(), wanted, now):
                moved.extend([event.booking] if isinstance(event, BookingMoved) else [])
                yield event
            view = maintenance_view(books, books.blocks[name], now, moved)
            return maintenance_preview(view, starts_now=begins == now)

        if dry_run:
            return rehearse(plan, self._books, self._clock(), ask.caller.key)
        made = await self._change(ask, name, confirmed(plan, confirmation))
        return maintenance_view(self._books, maintenance.find_block(self._books, made), self._clock(), moved)

    async def blocks(self) -> list[MaintenanceView]:
        return [
            maintenance_view(self._books, b, self._clock())
            for b in sorted(self._books.blocks.values(), key=lambda b: b.start)
        ]

    async def unblock(self, ask: ChangeContext, block_id: str) -> None:
        await self._change(ask, block_id, lambda books, now: maintenance.unblock(books, block_id))

    async def add_model(self, ask: ChangeContext, model: ModelConfig, *, replace: bool) -> views.ModelView:
        configured = self._config.models
        return await self._change_model(
            ask, model.name, lambda books, now: catalog.add(configured, books, model, replace=replace)
        )

    async def set_loaded(self, ask: ChangeContext, name: str, *, loaded: bool) -> views.ModelView:
        configured = self._config.models
        return await self._change_model(
            ask, name, lambda books, now: catalog.set_loaded(configured, books, name, now, loaded=loaded)
        )

    async def forget_evidence(self, ask: ChangeContext, name: str) -> views.ModelView:
        return await self._change_model(
            ask, name, lambda books, now: catalog.forget_evidence(books, name, self._fleet().routes)
        )

    async def remove_model(self, ask: ChangeContext, name: str) -> None:
        await self._change(ask, name, lambda books, now: catalog.remove(self._config.models, books, name))

    async def _change_model(self, ask: ChangeContext, name: str, decide: Decide) -> views.ModelView:
        await self._change(ask, name, decide)
        await self.until_observed()
        return self._fleet().model(self._catalog.find(name))

    def _drain(self, node: str, books: LedgerState, now: datetime) -> Generator[Event, None, DrainPreview]:
        yield from drains.drain(books, node)
        return drain_preview(node, *drains.forecast(books, self._market(), node, now))

    def _fleet(self) -> views.Fleet:
        faults = self._gateways.provider_faults(self._clock())
        routes = self._publisher.snapshot.routes
        return views.Fleet(self._desired(), self._require_observed(), self._outlook, routes, faults, self._books)
