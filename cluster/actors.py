"""Every actor call goes through here, so that the rest of the code sees plain async objects."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, cast

import ray
from ray.exceptions import RayError, RayTaskError

from cluster.errors import Unavailable

NAMESPACE = "slotbook"
LEDGER = "ledger"

T = TypeVar("T")


def start(actor_class: type[T], name: str, *arguments: object, num_gpus: int = 0) -> T:
    """Ray restarts it whenever it dies, by running its constructor again."""
    options = {"num_cpus": 0, "num_gpus": num_gpus, "max_restarts": -1, "max_concurrency": 10_000}
    remote: Any = ray.remote(actor_class)
    handle = remote.options(name=name, namespace=NAMESPACE, lifetime="detached", **options).remote(*arguments)
    return cast(T, _Remote(name, handle))


def find(actor_class: type[T], name: str) -> T:
    return cast(T, _Remote(name, ray.get_actor(name, namespace=NAMESPACE)))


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
