"""Whether a running engine still matches its model's configuration, or must be replaced."""

from functools import lru_cache

from cluster.config.models import ModelConfig
from cluster.protocol.engines import EngineSpec


def changed_settings(model: ModelConfig, running: EngineSpec) -> tuple[str, ...]:
    """Returns the keys of `model` that the running engine does not honour. With none, the engine can be reused.

    A smaller context is no change, since the engine has enough. Memory is not checked either: an engine that runs has
    proved that it fits.
    """
    return _changed_settings(model, running.model, running.context)


@lru_cache(maxsize=4096)
def _changed_settings(model: ModelConfig, running: ModelConfig, context: int) -> tuple[str, ...]:
    changed = tuple(key for key, value in model.engine_settings.items() if value != getattr(running, key))
    return (*changed, "context") if model.context > max(context, running.context) else changed
