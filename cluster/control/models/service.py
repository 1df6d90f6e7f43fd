"""The model service lists, adds, loads, unloads, resets and removes models."""

from cluster.config.models import ModelConfig
from cluster.control.common.service import Service
from cluster.control.models.catalog import Catalog, forget_measurements
from cluster.control.models.views import ModelView, ModelViews
from cluster.ledger.state import Decide
from cluster.protocol.callers import ChangeContext


class ModelService(Service):
    async def all(self) -> list[ModelView]:
        return list(map(self._views().model, self.context.models.values()))

    async def config(self, name: str) -> ModelConfig:
        return self._catalog().find(name)

    async def add(self, origin: ChangeContext, model: ModelConfig, *, replace: bool) -> ModelView:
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

    def _catalog(self) -> Catalog:
        return Catalog(self.context.config.models, self.state)

    def _views(self) -> ModelViews:
        context, cluster = self.context, self.context.cluster
        faults = context.gateways.provider_faults(context.clock())
        return ModelViews(
            context.target_state(), cluster.require_actual(), context.snapshot.routes, cluster.status, faults
        )
