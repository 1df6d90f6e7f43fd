"""The model service lists, adds, changes, loads, unloads, resets and removes models."""

from collections.abc import Mapping
from typing import Any

from cluster.common.errors import Invalid, SlotbookError
from cluster.config.changes import HIDDEN, as_written, without_secrets
from cluster.config.models import ModelConfig
from cluster.config.secrets import require_provider_keys
from cluster.control.common.service import Service
from cluster.control.models.catalog import Catalog, forget_measurements
from cluster.control.models.changes import needs_new_engines
from cluster.control.models.views import ModelDetail, ModelView, ModelViews
from cluster.control.provider_keys import PROVIDER_KEYS
from cluster.ledger.state import Decide
from cluster.protocol.callers import Caller, ChangeContext


class ModelService(Service):
    async def all(self) -> list[ModelView]:
        return list(map(self._views().model, self.context.models.values()))

    async def config(self, name: str) -> ModelConfig:
        return self._catalog().find(name)

    async def get(self, caller: Caller, name: str) -> ModelDetail:
        catalog = self._catalog()
        settings = without_secrets(as_written(catalog.written(name)))
        if caller.is_reader and "engine_args" in settings:  # A flag may hold a token.
            settings["engine_args"] = HIDDEN
        return ModelDetail(**dict(self._views().model(catalog.find(name))), settings=settings)

    async def to_check(self, name: str, changes: Mapping[str, Any]) -> list[ModelConfig]:
        """Refuses changes that are wrong or would break a booking, and returns the model if a node must check it."""
        catalog = self._catalog()
        catalog.change(name, changes)
        model = catalog.with_changes(name, changes)
        return [model] if needs_new_engines(catalog.find(name), model) else []

    async def change(self, origin: ChangeContext, name: str, changes: Mapping[str, Any]) -> ModelDetail:
        if "providers" in changes:
            self._require_keys(self._catalog().with_changes(name, changes))
        await self._change(origin, name, lambda *_: self._catalog().change(name, changes))
        return await self.get(origin.caller, name)

    async def add(self, origin: ChangeContext, model: ModelConfig, *, replace: bool) -> ModelView:
        self._require_keys(model)
        return await self._change(origin, model.name, lambda *_: self._catalog().add(model, replace=replace))

    async def set_loaded(self, origin: ChangeContext, name: str, *, loaded: bool) -> ModelView:
        return await self._change(origin, name, lambda _, now: self._catalog().set_loaded(name, now, loaded=loaded))

    async def reset(self, origin: ChangeContext, name: str) -> ModelView:
        """Forgets a model's fingerprints and profiles, so that they are measured again."""
        return await self._change(origin, name, lambda state, _: forget_measurements(state, name, self._views().routes))

    async def remove(self, origin: ChangeContext, name: str) -> None:
        await self.context.change(origin, name, lambda *_: self._catalog().remove(name))

    async def _change(self, origin: ChangeContext, name: str, decide: Decide) -> ModelView:
        """Makes a change, and shows the model once the reconciler has seen that change."""
        await self.context.change(origin, name, decide)
        await self.context.until_observed()
        return self._views().model(await self.config(name))

    def _require_keys(self, model: ModelConfig) -> None:
        try:
            require_provider_keys([model], self.state[PROVIDER_KEYS])
        except SlotbookError as error:
            raise Invalid("invalid_model", str(error), param="providers") from None

    def _catalog(self) -> Catalog:
        return Catalog(self.context.config.models, self.state)

    def _views(self) -> ModelViews:
        context, cluster = self.context, self.context.cluster
        faults = context.gateways.provider_faults(context.clock())
        return ModelViews(
            context.target_state(), cluster.require_actual(), context.snapshot.routes, cluster.status, faults
        )
