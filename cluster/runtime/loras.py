"""Keeps the LoRA adapters of one engine as its model's configuration wants them."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Protocol

from cluster.common.errors import SlotbookError, Unavailable, explain
from cluster.config.engines import ENGINES, EngineName
from cluster.config.models import ModelConfig
from cluster.protocol.engines import LoraStatus
from cluster.protocol.models import Weights
from cluster.runtime.engine_registry import EngineRecord
from cluster.runtime.restarts import FAILED_FOR

logger = logging.getLogger(__name__)

_POLL_S = 0.2
_LOAD_WITHIN_S = 120


class LoraSource(Protocol):
    async def fetch_lora(self, base: ModelConfig, lora: ModelConfig, engine: EngineName) -> Weights: ...


class LoraLoader:
    """Fetches each adapter, and loads it into the running engine or says that this takes a new one.

    An adapter that fails never takes its base down, and is tried again each minute. vLLM keeps its adapters with its
    weights, so they outlast a sleep.
    """

    def __init__(
        self, record: EngineRecord, cache: LoraSource, report: Callable[[Mapping[str, LoraStatus]], None]
    ) -> None:
        self._record = record
        self._cache = cache
        self._report = report
        self._unwanted: list[str] = []
        """The engine still has adapters under these names, which are no longer configured."""
        self._retry_at_s: dict[str, float] = {}

    def want(self, model: ModelConfig) -> None:
        known = dict(self._record.status.loras)
        self._report({key: known.pop(key, LoraStatus(lora)) for key, lora in model.loras.items()})
        self._unwanted += [lora.served_as for lora in known.values() if lora.served_as]

    async def for_new_process(self) -> list[Weights]:
        """Forgets what the last process had loaded, and returns the adapters that the next must be started with."""
        self._unwanted, self._retry_at_s, status = [], {}, self._record.status
        self._report({key: LoraStatus(lora.model) for key, lora in status.loras.items()})
        files: list[Weights] = []
        for key, lora in status.loras.items() if ENGINES[status.spec.engine].loras == "at_start" else ():
            if weights := await self._fetch(key, lora):
                self._update(key, state="ready", served_as=str(len(files)), digest=weights.digest)
                files.append(weights)
        return files

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_POLL_S)
            while self._unwanted and self._loads_now:
                await self._post("unload", lora_name=self._unwanted.pop())
            for key, lora in self._record.status.loras.items():
                is_due = lora.state in ("loading", "failed") and time.monotonic() >= self._retry_at_s.get(key, 0)
                if is_due and self._record.status.state == "ready":
                    await self._load(key, lora)

    @property
    def _loads_now(self) -> bool:
        status = self._record.status
        return status.state == "ready" and ENGINES[status.spec.engine].loras == "live" and status.spec.takes_loras

    async def _load(self, key: str, lora: LoraStatus) -> None:
        process, weights = self._record.process, await self._fetch(key, lora)
        if not weights or self._record.status.state != "ready" or process is not self._record.process:
            return
        if not self._loads_now:
            self._update(key, state="needs_restart", error=None)
            return
        # vLLM's prefix cache knows an adapter by its name, so other weights must have another.
        name = f"{lora.model.name}@{weights.digest[:12]}"
        await self._post("unload", lora_name=name)  # An earlier owner may have loaded it and not recorded that.
        failure = await self._post("load", lora_name=name, lora_path=str(weights.folder))
        if process is not self._record.process:
            return
        if failure:
            cure = " Raise --max-lora-rank in the model's engine_args." if "max_lora_rank" in failure else ""
            self._fail(key, lora, f"The engine {failure}.{cure}")
        elif key in self._record.status.loras:
            self._update(key, state="ready", served_as=name, digest=weights.digest, error=None)
        else:
            self._unwanted.append(name)

    async def _fetch(self, key: str, lora: LoraStatus) -> Weights | None:
        spec = self._record.status.spec
        if spec.lora_error:
            self._fail(key, lora, f"The engine does not start with LoRA. {spec.lora_error}")
            return None
        try:
            return await self._cache.fetch_lora(spec.model, lora.model, spec.engine)
        except Unavailable:  # The cache is restarting.
            return None
        except Exception as error:
            self._fail(key, lora, explain(error), None if isinstance(error, SlotbookError | OSError) else error)
            return None

    async def _post(self, verb: str, **body: str) -> str | None:
        process = self._record.process
        return await process.call("POST", f"/v1/{verb}_lora_adapter", _LOAD_WITHIN_S, body) if process else "ended"

    def _fail(self, key: str, lora: LoraStatus, cause: str, unexpected: Exception | None = None) -> None:
        error = f"The adapter {lora.model.name} could not be loaded. {cause}"
        if error != lora.error:
            logger.warning("%s", error, exc_info=unexpected)
        self._retry_at_s[key] = time.monotonic() + FAILED_FOR.total_seconds()
        self._update(key, state="failed", error=error)

    def _update(self, key: str, **changes: Any) -> None:
        if key in (loras := self._record.status.loras):
            self._report({**loras, key: replace(loras[key], **changes)})
