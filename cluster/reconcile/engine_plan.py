"""For an engine whose model is still wanted: reuse it, or restart it."""

from dataclasses import dataclass

from cluster.config import ModelConfig
from cluster.runtime.status import EngineSpec


@dataclass(frozen=True)
class Reuse:
    reason: str


@dataclass(frozen=True)
class Replace:
    """Restart it with the new settings."""

    reason: str


def for_running(model: ModelConfig, running: EngineSpec, *, in_use: bool) -> Reuse | Replace:
    """No fit check: a running engine has proved that it fits."""
    changed = [key for key, value in model.engine_settings.items() if value != getattr(running.model, key)]
    if model.context > max(running.context, running.model.context):
        changed.append("context")
    if not changed:
        return Reuse("it has the same weights and enough context")
    if in_use:
        return Reuse(f"it is in use, so its new {' and '.join(changed)} must wait")
    return Replace(f"its {' and '.join(changed)} changed")
