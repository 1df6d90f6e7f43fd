"""Every actor call goes through here, so that the rest of the code sees plain async objects."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

import ray
from ray.exceptions import RayError, RayTaskError

from cluster.errors import Unavailable

if TYPE_CHECKING:  # every actor imports this module, and should not load the others' code with it
    from cluster.models.actor import ModelCache
    from cluster.runtime.owner import RuntimeOwner

NAMESPACE = "slotbook"
LEDGER = "ledger"

T = TypeVar("T")


def owner_name(device_id: str) -> str:
    return f"owner:{device_id}"


def cache_name(node: str) -> str:
    return f"model-cache:{node}"


def start(actor_class: type[T], name: str, *arguments: object, num_gpus: int = 0) -> T:
    """Ray restarts it whenever it dies, by running its constructor again."""
    options = {"num_cpus": 0, "num_gpus": num_gpus, "max_restarts": -1, "max_concurrency": 10_000}
    remote: Any = ray.remote(actor_class)
    handle = remote.options(name=name, namespace=NAMESPACE, lifetime="detached", **options).remote(*arguments)
    return cast(T, _Remote(name, handle))


def find(name: str) -> Any:
    return _Remote(name, ray.get_actor(name, namespace=NAMESPACE))


class Nodes:
    """Finds each node's actors by name."""

    async def owner(self, device_id: str) -> "RuntimeOwner":
        return cast("RuntimeOwner", await asyncio.to_thread(find, owner_name(device_id)))

    async def cache(self, node: str) -> "ModelCache":
        return cast("ModelCache", await asyncio.to_thread(find, cache_name(node)))


class _Remote:
    def __init__(self, name: str, handle: Any) -> None:
        self._name = name
        self._handle = handle

    def __reduce__(self) -> tuple[type["_Remote"], tuple[str, Any]]:
        return _Remote, (self._name, self._handle)

    def __getattr__(self, method: str) -> Callable[..., Awaitable[Any]]:
        remote_method = getattr(self._handle, method)

        async def call(*arguments: object, **keywords: object) -> Any:
            try:
                return await remote_method.remote(*arguments, **keywords)
            except RayTaskError as error:
                raise error.cause from error
            except RayError as error:  # it may or may not have run
                raise Unavailable("restarting", f"Slotbook's {self._name} is restarting. Try again shortly.") from error

        return call
