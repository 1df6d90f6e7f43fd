"""For an engine whose model is still wanted: reuse it, or restart it."""

from dataclasses import dataclass
from functools import lru_cache

from cluster.config.schema import ModelConfig
from cluster.protocol.engines import EngineSpec


@dataclass(frozen=True)
class Reuse:
    reason: str


@dataclass(frozen=True)
class Replace:
    """Restart it with the new settings."""

    reason: str


def for_running(model: ModelConfig, running: EngineSpec, *, in_use: bool) -> Reuse | Replace:
    """No fit check: a running engine has proved that it fits."""
    changed = _changed(model, running.model, running.context)
    if not changed:
        return Reuse("it has the same weights and enough context")
    if in_use:
        return Reuse(f"it is in use, so its new {' and '.join(changed)} must wait")
    return Replace(f"its {' and '.join(changed)} changed")


@lru_cache(maxsize=4096)
def _changed(model: ModelConfig, running: ModelConfig, context: int) -> tuple[str, ...]:
    changed = tuple(key for key, value in model.engine_settings.items() if value != getattr(running, key))
    return (*changed, "context") if model.context > max(context, running.context) else changed
