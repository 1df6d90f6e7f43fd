"""Reads the configuration file again, and puts it in the place of the running one. `reloads.py` has the decisions."""

import asyncio
from collections.abc import Callable
from datetime import datetime
from functools import partial
from pathlib import Path

from cluster.common.errors import Conflict, Invalid, SlotbookError, Unavailable, explain
from cluster.config.changes import differences
from cluster.config.file import load_config
from cluster.config.models import ModelConfig
from cluster.config.schema import Config
from cluster.config.secrets import require_secrets
from cluster.control import reloads
from cluster.control.capacity import current_capacity
from cluster.control.common import idempotency
from cluster.control.common.confirmations import Planned, code_for, rehearse, require_unchanged
from cluster.control.models.catalog import Catalog
from cluster.control.models.changes import needs_new_engines
from cluster.control.plane.control_plane import ControlPlane, adopt_configuration
from cluster.control.provider_keys import PROVIDER_KEYS
from cluster.control.reloads import LAST_RELOAD, ConfigReloaded, ConfigView, KeyChange, ReloadPreview
from cluster.ledger.state import Events, LedgerState
from cluster.protocol.callers import Caller, ChangeContext


class Reloader:
    """`save` keeps a configuration for a restart of the ledger alone, which Ray would give the first one."""

    def __init__(self, plane: ControlPlane, save: Callable[[Config], None]) -> None:
        self._plane, self._save = plane, save
        self._one_at_a_time = asyncio.Lock()

    async def view(self) -> ConfigView:
        last = self._plane.state[LAST_RELOAD].get("")
        return ConfigView(file=self._plane.boot.config_file, reloaded_at=last.at if last else None)

    async def preview(self, caller: Caller) -> tuple[ReloadPreview, list[ModelConfig]]:
        """Returns what a reload would do, and the models that a node must check, since they would get new engines."""
        written = await self._read()
        return self._rehearse(caller, written), self._with_new_engines(Catalog(written.models, self._plane.state))

    async def reload(self, origin: ChangeContext, confirmation: str | None) -> ReloadPreview:
        plane = self._plane
        async with self._one_at_a_time:
            written = await self._read()
            async with plane.writer.lock:  # No booking may be sold between the check and the change.
                shown, before = self._rehearse(origin.caller, written), plane.config
                if idempotency.earlier_subject(plane.state, origin):
                    return shown
                require_unchanged(shown, confirmation)
                self._adopt(reloads.without_restart(before, written))
            try:
                await plane.change(origin, "configuration", partial(self._record, shown))
            except Unavailable:
                self._adopt(before)
                raise
        await plane.publisher.until_known()
        return shown

    async def _read(self) -> Config:
        if not (file := self._plane.boot.config_file):
            raise Conflict("no_config_file", "Slotbook was started without --config, so there is no file to reload.")
        try:
            written = await asyncio.to_thread(load_config, Path(file))
            state = self._plane.state
            require_secrets(written, Catalog(written.models, state).models.values(), state[PROVIDER_KEYS])
        except (SlotbookError, OSError) as error:
            raise Invalid("invalid_configuration", f"{explain(error)} Nothing was changed.") from None
        return written

    def _rehearse(self, caller: Caller, written: Config) -> ReloadPreview:
        plane = self._plane

        def plan(state: LedgerState, now: datetime) -> Planned[ReloadPreview]:
            applied, running = reloads.without_restart(plane.config, written), plane.catalog
            catalog = Catalog(applied.models, state)
            running.require_bookings_kept(catalog.models)
            running.require_kept_by(applied.models)
            old = reloads.in_effect(plane.config, running.models, current_capacity(state))
            yield from adopt_configuration(state, applied, plane.boot)
            changes = list(differences(old, reloads.in_effect(applied, catalog.models, current_capacity(state))))
            waiting = reloads.waiting_for_restart(applied, written)
            return ReloadPreview(
                file=plane.boot.config_file or "",
                changes=list(map(KeyChange.of, changes)),
                restarts_engines=[m.name for m in self._with_new_engines(catalog) if m.name in running.models],
                needs_restart=list(map(KeyChange.of, waiting)),
                confirmation=code_for(sorted(map(repr, changes + waiting))),
            )

        return rehearse(plan, plane.state, plane.clock(), caller.key)

    def _with_new_engines(self, catalog: Catalog) -> list[ModelConfig]:
        return [
            model for name, model in catalog.models.items() if needs_new_engines(self._plane.models.get(name), model)
        ]

    def _adopt(self, config: Config) -> None:
        try:
            self._save(config)
        except OSError as error:
            raise Unavailable("ledger_unwritable", explain(error)) from None
        self._plane.config = config
        self._plane.publish()

    def _record(self, shown: ReloadPreview, state: LedgerState, now: datetime) -> Events:
        yield from adopt_configuration(state, self._plane.config, self._plane.boot)
        if shown.changes:
            yield ConfigReloaded(keys=tuple(change.key for change in shown.changes))
