"""Every actor call goes through here, so that the rest of the code sees plain async objects."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar, cast

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from cluster.common.errors import Unavailable

if TYPE_CHECKING:  # every actor imports this module, and should not load the others' code with it
    from cluster.models.actor import ModelCache
    from cluster.runtime.owner import RuntimeOwner

NAMESPACE = "slotbook"
LEDGER = "ledger"

T = TypeVar("T")


@dataclass(frozen=True)
class ActorPlacement:
    """Where on an existing cluster an actor runs, and the term of the driver that calls it."""

    node_id: str
    term: int | None = None
    reserves_gpu: bool = False
    """In a placement group, which keeps that very GPU for it while it restarts and its engines run on."""


def owner_name(node_id: str, key: str) -> str:
    return f"owner:{node_id}:{key}"


def is_owner(name: str) -> bool:
    return name.startswith("owner:")


def node_of(name: str) -> str:
    """Empty for the ledger."""
    return name.partition(":")[2].partition(":")[0]


def cache_name(owner: str) -> str:
    return f"model-cache:{node_of(owner)}"


def on_node(node_id: str) -> dict[str, str]:
    return {"ray.io/node-id": node_id}


def start(
    actor_class: type[T], name: str, *arguments: object, num_gpus: int = 0, at: ActorPlacement | None = None
) -> T:
    """Unless it exists. Ray restarts it whenever it dies, by running its constructor again."""
    options: dict[str, Any] = {"num_cpus": 0, "num_gpus": num_gpus, "max_restarts": -1, "max_concurrency": 10_000}
    options["enable_task_events"] = False  # or Ray keeps a record of every poll, at a cost in three processes
    if at and at.reserves_gpu:
        options |= {
            "num_gpus": 1,
            "scheduling_strategy": PlacementGroupSchedulingStrategy(_reserve_gpu(name, at.node_id)),
        }
    elif at:
        options["label_selector"] = on_node(at.node_id)
    remote: Any = ray.remote(actor_class)
    remote = remote.options(name=name, namespace=NAMESPACE, lifetime="detached", get_if_exists=True, **options)
    return cast(T, _ActorProxy(name, remote.remote(*arguments), at.term if at else None))


def find(name: str, term: int | None = None) -> Any:
    return _ActorProxy(name, ray.get_actor(name, namespace=NAMESPACE), term)


def names() -> set[str]:
    return set(ray.util.list_named_actors())


def reservations() -> set[str]:
    groups = ray.util.placement_group_table().values()
    return {group["name"] for group in groups if is_owner(group["name"]) and group["state"] != "REMOVED"}


def remove(name: str) -> None:
    with suppress(ValueError):  # there is none
        ray.kill(ray.get_actor(name, namespace=NAMESPACE))
    with suppress(ValueError):
        ray.util.remove_placement_group(ray.util.get_placement_group(name))


def _reserve_gpu(name: str, node_id: str) -> Any:
    with suppress(ValueError):
        return ray.util.get_placement_group(name)
    return ray.util.placement_group(
        [{"GPU": 1}], name=name, lifetime="detached", bundle_label_selector=[on_node(node_id)]
    )


class NodeActors:
    """Finds a node's actors, by the name of one of its owners."""

    async def owner(self, name: str) -> "RuntimeOwner":
        return cast("RuntimeOwner", await _find_on_node(name))

    async def cache(self, owner: str) -> "ModelCache":
        return cast("ModelCache", await _find_on_node(cache_name(owner)))


async def _find_on_node(name: str) -> Any:
    try:
        return await asyncio.to_thread(find, name)
    except ValueError:
        raise Unavailable("node_unreachable", "That node has left the cluster, or has not joined yet.") from None


class _ActorProxy:
    def __init__(self, name: str, handle: Any, term: int | None) -> None:
        self._name = name
        self._handle = handle
        self._term = term

    def __reduce__(self) -> tuple[type["_ActorProxy"], tuple[str, Any, int | None]]:
        return _ActorProxy, (self._name, self._handle, self._term)

    def __getattr__(self, method: str) -> Callable[..., Awaitable[Any]]:
        remote_method = getattr(self._handle, method if self._term is None else "call_fenced")
        fence = () if self._term is None else (self._term, method)

        async def call(*arguments: object, **keywords: object) -> Any:
            try:
                return await remote_method.remote(*fence, *arguments, **keywords)
            except RayTaskError as error:
                raise error.cause from error
            except RayError as error:  # it may or may not have run
                what = self._name.partition(":")[0]
                raise Unavailable("restarting", f"Slotbook's {what} is restarting. Try again shortly.") from error

        return call
