"""Gives calls within one process the cost of pickling that they would have between two."""

import asyncio
import pickle
from typing import Any, TypeVar, cast

T = TypeVar("T")


def crossed(value: T) -> T:
    """Returns a value as it would arrive in another process."""
    return cast(T, pickle.loads(pickle.dumps(value)))


def across_processes(actor: T) -> T:
    return cast(T, _Pickling(actor))


class _Pickling:
    def __init__(self, target: Any) -> None:
        self._target = target

    def __getattr__(self, name: str) -> "_Pickling":
        return _Pickling(getattr(self._target, name))

    async def __call__(self, *arguments: object, **keywords: object) -> Any:
        await asyncio.sleep(0)
        return crossed(await self._target(*crossed(arguments), **crossed(keywords)))
