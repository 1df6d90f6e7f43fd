"""The actor that alone downloads, verifies and evicts model files on one node."""

import asyncio
import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path

from cluster.common.clock import LedgerClock
from cluster.common.errors import Conflict, Invalid, SlotbookError, explain
from cluster.common.fence import Fenced
from cluster.common.ids import stable_hash
from cluster.common.paths import Paths
from cluster.common.report_watch import ReportWatch
from cluster.config.engines import ENGINES, EngineName
from cluster.config.models import ModelConfig
from cluster.config.schema import CacheConfig
from cluster.models.prepare import check_fit, fetch_for, is_intact_for, read_metadata, require_servable, sharing_of
from cluster.models.store import ModelStore
from cluster.protocol.devices import Device
from cluster.protocol.engine_choice import devices_for, engine_for
from cluster.protocol.engines import DeviceStatus
from cluster.protocol.models import CacheStatus, FetchProgress, ModelMetadata, Sharing, Weights, cache_key

logger = logging.getLogger(__name__)

_STOPPED_WITHIN_S = 2


class FetchCancelled(SlotbookError):
    """The operator stopped a fetch. What was downloaded is kept, so that it can be resumed."""


@dataclass
class _CachedModel:
    """What the cache reports of one model, with the fetch that is running for it."""

    status: CacheStatus
    fetching: asyncio.Task[Weights | None] | None = None
    cancelled: bool = False
    loras_to_pull: list[ModelConfig] = field(default_factory=list)

    def update(self, **changes: object) -> None:
        self.status = replace(self.status, **changes)  # type: ignore[arg-type]


class ModelCache(Fenced):
    """Runs the node's blocking store in threads, and reports each model's state by its cache key."""

    def __init__(self, devices: Sequence[Device], paths: Paths, limits: CacheConfig) -> None:
        super().__init__(paths)
        self._devices = devices
        self._clock = LedgerClock()
        self._store = ModelStore(paths.models, limits)
        self._models: dict[str, _CachedModel] = {}
        self._watch = ReportWatch[dict[str, CacheStatus]]()

    def __repr__(self) -> str:
        return f"ModelCache({self._devices[0].node})"

    async def report(self, now: datetime | None = None, limits: CacheConfig | None = None) -> dict[str, CacheStatus]:
        """Returns every model's status. The cache takes on the ledger's time `now` and the current `limits`."""
        self._clock.follow(now)
        if limits:
            self._store.disk.limits = limits
        self._watch.reported = await self._look()
        return self._watch.reported

    async def until_changed(self) -> None:
        """Returns once the last report no longer holds, in anything but how far a fetch has come."""
        await self._watch.until_changed(self._look, lambda one, last: one != last and _stages(one) != _stages(last))

    async def check(self, model: ModelConfig, devices: Sequence[DeviceStatus]) -> None:
        """Refuses a model that could never run on these devices, before any weights are downloaded."""
        try:
            fitting = await asyncio.to_thread(check_fit, model, self._store, devices)
        except (SlotbookError, OSError) as error:
            raise Invalid("invalid_model", explain(error)) from None
        if isinstance(fitting, str):
            raise Conflict("does_not_fit", fitting)

    async def inspect(self, model: ModelConfig) -> None:
        """Reads the model's metadata and looks whether its weights are here, unless that has been done."""
        cached = self._cached(model)
        if cached.status.inspected:
            return
        try:
            metadata = await asyncio.to_thread(read_metadata, self._store, model, self._devices)
            cached.update(metadata=metadata)  # A host may be able to run what this node cannot.
            require_servable(model, metadata, self._devices)
            fetched = await self._is_intact(model, metadata)
        except Exception as error:
            cached.update(error=explain(error), failed_at=self._clock())
            raise
        cached.update(inspected=True, metadata=metadata, fetched=bool(fetched), error=None)

    async def pin(self, model: ModelConfig, commit: str) -> None:
        """Has a host run the commit that the cluster runs, since the model's branch may have moved on."""
        self._store.pin(model, commit)
        if (metadata := (cached := self._cached(model)).status.metadata) and metadata.revision != commit:
            cached.update(inspected=False, metadata=None, fetched=False)

    async def prepare_for_hosts(self, model: ModelConfig) -> None:
        """Finds out whether untrusted hosts may have the model, and fetches what is needed to count their tokens."""
        cached = self._cached(model)
        try:
            cached.update(sharing=await asyncio.to_thread(sharing_of, self._store, model))
        except Exception:
            error = f"Untrusted hosts do not get {model.name} until the hub has said that it is public."
            cached.update(sharing=Sharing(error=error))
            raise

    async def fetch(self, model: ModelConfig) -> Weights | None:
        """Returns the model's weights, checking them each time and fetching again whatever is damaged.

        Concurrent calls wait for the same fetch, which goes on if a caller is cancelled.
        """
        return await asyncio.shield(self._begin_fetch(model))

    async def fetch_lora(self, base: ModelConfig, lora: ModelConfig, engine: EngineName) -> Weights:
        """Returns an adapter's files as that engine loads them. They are kept for as long as its base's are."""
        if not (needed := ENGINES[engine].weights_format):  # The simulator reads no files.
            return Weights(Path(lora.source or ""), "", stable_hash(lora.source, lora.revision))
        return await asyncio.to_thread(self._store.fetch_lora, base, lora, as_gguf=needed == "gguf")

    async def pull(self, model: ModelConfig) -> None:
        """Begins a fetch of the model and its adapters, and returns at once. `report` shows how it goes."""
        self._cached(model).loras_to_pull = list(model.loras.values())
        self._begin_fetch(model)
        self._watch.look_now()

    async def cancel(self, name: str) -> None:
        """Cancels the model's fetches. It waits only briefly, as a stalled download notices when its read times out."""
        for cached in list(self._models.values()):
            if cached.status.model.name == name and cached.fetching:
                cached.cancelled = True
                await asyncio.wait([cached.fetching], timeout=_STOPPED_WITHIN_S)
        self._watch.look_now()

    async def verify(self, model: ModelConfig, digest: str) -> bool | None:
        """Says whether the files that an engine loaded are unchanged, or None if there is no telling."""
        with suppress(SlotbookError, OSError):
            await self.inspect(model)
            return await self._is_intact(model, self._cached(model).status.metadata, digest)
        return None

    async def retain(self, in_use: Collection[str], known: Collection[str]) -> None:
        """Keeps the models `in_use` from eviction, and forgets those not even `known`. Both hold cache keys."""
        for key in self._models.keys() - {*known, *in_use}:
            self._models.pop(key).cancelled = True
        for key, cached in list(self._models.items()):
            if key in in_use and not cached.status.held and cached.status.inspected and cached.status.metadata:
                await asyncio.to_thread(self._store.hold, cached.status.model)
            cached.update(held=key in in_use and cached.status.inspected)
        self._release_unused()

    async def _look(self) -> dict[str, CacheStatus]:
        return {name: cached.status for name, cached in self._models.items()}

    def _begin_fetch(self, model: ModelConfig) -> asyncio.Task[Weights | None]:
        cached = self._cached(model)
        if cached.fetching is None:
            cached.cancelled = False
            cached.update(fetching=True, model=model)  # Which of its keys are written may have changed.
            cached.fetching = asyncio.create_task(self._fetch(cached))
            # The report carries any error, so it is retrieved here only to keep asyncio from logging it.
            cached.fetching.add_done_callback(lambda task: task.cancelled() or task.exception())
        return cached.fetching

    async def _fetch(self, cached: _CachedModel) -> Weights | None:
        model, loop, worked = cached.status.model, asyncio.get_running_loop(), False

        def on_progress(progress: FetchProgress) -> None:
            nonlocal worked
            if cached.cancelled:
                raise FetchCancelled(f"The fetch of {model.name} was cancelled.")
            worked = True
            loop.call_soon_threadsafe(lambda: cached.update(progress=progress))

        try:
            await self.inspect(model)
            metadata = cached.status.metadata
            device = self._device(model, metadata)
            weights = await asyncio.to_thread(fetch_for, self._store, model, device, metadata, on_progress)
            while cached.loras_to_pull and not cached.cancelled:
                await self._pull_lora(model, cached.loras_to_pull.pop(), engine_for(model, device, metadata))
        except Exception as error:
            cause = None if isinstance(error, FetchCancelled) else explain(error)
            cached.update(fetched=False, error=cause, failed_at=self._clock())
            raise
        else:
            cached.update(fetched=True, error=None)
            return weights
        finally:
            if worked:
                await self._notice_evictions()
            cached.fetching = None
            cached.update(fetching=False, progress=None)
            self._release_unused()

    async def _pull_lora(self, base: ModelConfig, lora: ModelConfig, engine: EngineName) -> None:
        """An adapter's fault must not fail its base, whose engine may be waiting for the same fetch."""
        try:
            await self.fetch_lora(base, lora, engine)
        except (SlotbookError, OSError) as error:
            logger.warning("The adapter %s was not pulled. %s", lora.name, explain(error))

    async def _notice_evictions(self) -> None:
        """Finds the models whose files were evicted to free space for a download, and reports them as not fetched."""
        for cached in list(self._models.values()):
            status = cached.status
            if status.fetched and not status.held and not cached.fetching:
                with suppress(SlotbookError, OSError):
                    cached.update(fetched=bool(await self._is_intact(status.model, status.metadata)))

    async def _is_intact(
        self, model: ModelConfig, metadata: ModelMetadata | None, digest: str | None = None
    ) -> bool | None:
        device = self._device(model, metadata)
        return await asyncio.to_thread(is_intact_for, self._store, model, device, metadata, digest)

    def _device(self, model: ModelConfig, metadata: ModelMetadata | None) -> Device:
        """Returns a device for the model. Its kind decides the engine, and so the format that the files must have."""
        return (devices_for(model, self._devices, metadata) or self._devices)[0]

    def _release_unused(self) -> None:
        self._store.release_all_but([key for key, c in self._models.items() if c.status.held or c.fetching])

    def _cached(self, model: ModelConfig) -> _CachedModel:
        return self._models.setdefault(cache_key(model), _CachedModel(CacheStatus(model)))


def _stages(report: dict[str, CacheStatus]) -> dict[str, CacheStatus]:
    return {key: replace(status, progress=None) for key, status in report.items()}
