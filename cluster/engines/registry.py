"""The adapter of each engine that `cluster.config.engines` registers."""

from pkgutil import resolve_name

from cluster.config.engines import ENGINES, EngineName
from cluster.engines.adapter import EngineAdapter

ADAPTERS: dict[EngineName, EngineAdapter] = {name: resolve_name(engine.adapter)() for name, engine in ENGINES.items()}
