"""Works out what reloading the configuration file would change, and records that it was done.

The file stays the truth, so the log holds only the names of the keys that changed.
"""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from cluster.config.changes import Difference, as_written, differences, without_secrets
from cluster.config.file import dotted
from cluster.config.models import ModelConfig
from cluster.config.schema import CapacityConfig, Config, GatewayConfig
from cluster.control.common.confirmations import Preview
from cluster.ledger.schema import Feature, Summary
from cluster.ledger.state import Stamped, TableSpec
from cluster.protocol.records import Stored

_KEYS_SHOWN = 10

# Records


class ConfigReloaded(Stored):
    type: Literal["config_reloaded"] = "config_reloaded"
    keys: tuple[str, ...]


LAST_RELOAD = TableSpec("last_reload", str, Stamped[ConfigReloaded])
"""Its one row is under the empty name."""


def _summarize(event: ConfigReloaded, *_: object) -> Summary:
    more = f" and {len(event.keys) - _KEYS_SHOWN} more" if len(event.keys) > _KEYS_SHOWN else ""
    return "configuration", f"Reloaded the configuration, which changed {', '.join(event.keys[:_KEYS_SHOWN])}{more}"


FEATURE = Feature(
    ConfigReloaded,
    lambda state, event, at, author: state[LAST_RELOAD].put("", Stamped(at, author, event)),
    [LAST_RELOAD],
    _summarize,
)

# Decisions


def without_restart(running: Config, written: Config) -> Config:
    """Returns the new configuration with the old values of the keys that Ray or the driver was started with."""
    fixed = {"run_timeout", "per_node"}
    new_keys = written.gateway.model_dump(exclude=fixed, exclude_unset=True)
    gateway = GatewayConfig(**new_keys, **running.gateway.model_dump(include=fixed, exclude_unset=True))
    kept = {"ledger": running.ledger, "cache": running.cache, "cluster": running.cluster, "gateway": gateway}
    return written.model_copy(update=kept)


def in_effect(config: Config, models: Mapping[str, ModelConfig], capacity: CapacityConfig) -> object:
    """Returns the keys to compare. Commands may have changed the models and the capacity since the file was read."""
    return as_written(dict(config) | {"capacity": dict(capacity), "models": dict(models)})


def waiting_for_restart(applied: Config, written: Config) -> list[Difference]:
    return list(differences(as_written(dict(applied)), as_written(dict(written))))


# Views


class KeyChange(BaseModel):
    key: str
    old: Any = Field(description="It is null if the key was not written")
    new: Any

    @classmethod
    def of(cls, difference: Difference) -> "KeyChange":
        location, old, new = difference
        return cls(key=dotted(location), old=without_secrets(old, location), new=without_secrets(new, location))


class ConfigView(BaseModel):
    file: str | None = Field(description="Its path on the head, or null if Slotbook was started without one")
    reloaded_at: datetime | None


class ReloadPreview(Preview):
    file: str
    changes: list[KeyChange]
    restarts_engines: list[str] = Field(description="These models' engines restart, each once it is not in use")
    needs_restart: list[KeyChange] = Field(description="These keep their old values until Slotbook is started again")
