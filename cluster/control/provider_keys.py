"""The operator stores a provider's key under the name in its `api_key_env`, where it takes that variable's place.

The log and the projection hold the key only sealed. It is opened for the snapshot, and no view shows it.
"""

import re
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from cluster.common.errors import Conflict, Invalid, NotFound
from cluster.common.sealing import SEALING_KEY_VARIABLE
from cluster.config.models import ModelConfig
from cluster.config.secrets import has_provider_key
from cluster.control.common.confirmations import Planned, Preview, code_for, confirmed
from cluster.control.common.service import Service
from cluster.ledger.schema import Feature, Summary
from cluster.ledger.state import Events, LedgerState, Stamped, TableSpec
from cluster.protocol.callers import Caller, ChangeContext
from cluster.protocol.records import Stored

_MOST_KEYS = 1000

# Records


class ProviderKeySet(Stored):
    type: Literal["provider_key_set"] = "provider_key_set"
    name: str
    sealed: str | None
    """None removes the key."""


PROVIDER_KEYS = TableSpec("provider_keys", str, Stamped[ProviderKeySet])


def _apply(state: LedgerState, event: ProviderKeySet, at: datetime, author: str) -> None:
    state[PROVIDER_KEYS].put(event.name, None if event.sealed is None else Stamped(at, author, event))


def _summarize(event: ProviderKeySet, *_: object) -> Summary:
    return event.name, f"{'Removed' if event.sealed is None else 'Stored'} the provider key {event.name}"


FEATURE = Feature(ProviderKeySet, _apply, [PROVIDER_KEYS], _summarize)

# Views


class ProviderKeyView(BaseModel):
    name: str
    source: Literal["stored", "environment", "missing"] = Field(description="Where the key in use comes from")
    models: list[str] = Field(description="The models with a provider whose api_key_env has this name")
    set_at: datetime | None


class ProviderKeyPreview(Preview, ProviderKeyView):
    """The key as it is before the change."""

    warning: str | None


def unopened_faults(state: LedgerState, opened: Mapping[str, str]) -> Iterable[str]:
    return (
        f"The provider key {name} was stored with a sealing key that is not here. Put back sealing.key or "
        f"{SEALING_KEY_VARIABLE} and restart, or run `slotbook provider-key set {name}`."
        for name in state[PROVIDER_KEYS]
        if name not in opened
    )


def _models_by_key(models: Iterable[ModelConfig]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for model in models:
        for name in filter(None, {provider.api_key_env for provider in model.providers}):
            found.setdefault(name, []).append(model.name)
    return found


# Service


class ProviderKeyService(Service):
    async def all(self) -> list[ProviderKeyView]:
        names = {*self.state[PROVIDER_KEYS], *_models_by_key(self.context.models.values())}
        return list(map(self._view, sorted(names)))

    async def preview(self, caller: Caller, name: str) -> ProviderKeyPreview:
        return self._preview(caller, lambda *_: self._plan(name, ""))

    async def set(self, origin: ChangeContext, name: str, key: str, confirmation: str | None) -> ProviderKeyView:
        sealed = self.context.sealer.seal(key)
        await self.context.change(origin, name, confirmed(lambda *_: self._plan(name, sealed), confirmation))
        return self._view(name)

    async def remove(self, origin: ChangeContext, name: str) -> None:
        def decide(state: LedgerState, now: datetime) -> Events:
            if name not in state[PROVIDER_KEYS]:
                raise NotFound("key_not_found", "No key is stored under that name. `slotbook provider-key` lists them.")
            if (models := self._view(name).models) and not has_provider_key(name):
                raise Conflict(
                    "key_in_use", f"Model {models[0]} would be left without a key. Change its provider first."
                )
            yield ProviderKeySet(name=name, sealed=None)

        await self.context.change(origin, name, decide)

    def _plan(self, name: str, sealed: str) -> Planned[ProviderKeyPreview]:
        before, sealer, warning = self._view(name), self.context.sealer, None
        # A key that is pasted in place of its name must not reach the log, nor the message.
        if not (before.models or re.fullmatch(r"[A-Z_][A-Z0-9_]{0,63}", name)):
            raise Invalid("invalid_value", "name: write it as an api_key_env, such as OPENAI_API_KEY.", param="name")
        if not before.set_at and len(self.state[PROVIDER_KEYS]) >= _MOST_KEYS:
            raise Conflict("limit_exceeded", f"There are {_MOST_KEYS} provider keys already. Remove one first.")
        if sealer.uses_file and self.context.config.ledger.url:
            warning = (
                f"It is lost with {sealer.key_file}. If that disk does not last, set {SEALING_KEY_VARIABLE} first."
            )
        yield ProviderKeySet(name=name, sealed=sealed)
        code = code_for(name, before.models, before.set_at)
        return ProviderKeyPreview(**dict(before), warning=warning, confirmation=code)

    def _view(self, name: str) -> ProviderKeyView:
        stamp, is_stored = self.state[PROVIDER_KEYS].get(name), name in self.context.provider_keys
        return ProviderKeyView(
            name=name,
            source="stored" if is_stored else "environment" if has_provider_key(name) else "missing",
            models=_models_by_key(self.context.models.values()).get(name, []),
            set_at=stamp.at if stamp else None,
        )
