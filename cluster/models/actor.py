"""The actor that alone downloads and verifies model files on one node."""

import asyncio
from dataclasses import dataclass, replace

from cluster.config import ModelConfig
from cluster.devices.device import Device
from cluster.errors import explain
from cluster.models.prepare import fetch_for, inspect_for
from cluster.models.progress import Progress
from cluster.models.store import ModelStore
from cluster.models.weights import CacheStatus, Weights
from cluster.paths import Paths


@dataclass
class _Cached:
    status: CacheStatus
    fetching: asyncio.Task[Weights | None] | None = None

    def note(self, progress: Progress) -> None:
        self.status = replace(self.status, progress=progress)


class ModelCache:
    def __init__(self, node: str, paths: Paths) -> None:
        self._node = node
        self._store = ModelStore(paths.models)
        self._models: dict[str, _Cached] = {}

    def __repr__(self) -> str:
        return f"ModelCache({self._node})"

    async def report(self) -> dict[str, CacheStatus]:
        return {name: cached.status for name, cached in self._models.items()}

    async def inspect(self, model: ModelConfig, device: Device) -> None:
        cached = self._cached(model)
        if cached.status.inspected:
            return
        try:
            facts = await asyncio.to_thread(inspect_for, self._store, model, device)
        except Exception as error:
            cached.status = replace(cached.status, error=explain(error))
            raise
        cached.status = replace(cached.status, inspected=True, facts=facts, error=None)

    async def fetch(self, model: ModelConfig, device: Device) -> Weights | None:
        """Checks the files each time, and fetches again what is damaged. Concurrent calls share the work."""
        cached = self._cached(model)
        cached.fetching = cached.fetching or asyncio.create_task(self._fetch(cached, device))
        return await asyncio.shield(cached.fetching)

    async def _fetch(self, cached: _Cached, device: Device) -> Weights | None:
        model = cached.status.model
        try:
            await self.inspect(model, device)
            facts = cached.status.facts
            weights = await asyncio.to_thread(fetch_for, self._store, model, device, facts, cached.note)
        except Exception as error:
            cached.status = replace(cached.status, fetched=False, progress=None, error=explain(error))
            raise
        finally:
            cached.fetching = None
        cached.status = replace(cached.status, fetched=True, progress=None, error=None)
        return weights

    def _cached(self, model: ModelConfig) -> _Cached:
        if model.name not in self._models or self._models[model.name].status.model != model:
            self._models[model.name] = _Cached(CacheStatus(model))
        return self._models[model.name]
