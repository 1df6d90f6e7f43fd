"""Names, starts, finds and removes Slotbook's actors.

Every actor call goes through the proxy here, so that the rest of the code sees plain async objects and Slotbook's own
errors. An actor's name says which node it is on, so that any driver can find or remove it.
"""

import asyncio
from contextlib import suppress
from typing import Any, TypeVar, cast

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from cluster.common.errors import Unavailable

NAMESPACE = "slotbook"
LEDGER = "ledger"

T = TypeVar("T")


def owner_name(node_id: str, key: str) -> str:
    """Returns the name of an owner's actor. `key` tells the owners of one node apart."""
    return f"owner:{node_id}:{key}"


def is_owner(name: str) -> bool:
    return name.startswith("owner:")


def node_of(name: str) -> str:
    """Returns the id of the node in an actor's name, which is empty for the ledger."""
    return name.partition(":")[2].partition(":")[0]


def cache_name(owner: str) -> str:
    """Returns the name of the model cache on the same node as this owner."""
    return f"model-cache:{node_of(owner)}"


def on_node(node_id: str) -> dict[str, str]:
    """Returns the label selector that pins an actor or a task to one node."""
    return {"ray.io/node-id": node_id}


def start(
    actor_class: type[T], name: str, *arguments: object, num_gpus: int = 0, node_id: str = "", term: int | None = None
) -> T:
    """Starts a named actor, unless it exists. Whenever it dies, Ray restarts it by running its constructor again.

    On an existing cluster, `node_id` says where it runs. A placement group there keeps the actor's GPU for it while it
    restarts, since its engines run on meanwhile. With a `term`, the proxy's calls are fenced by that term.
    """
    options: dict[str, Any] = {"num_cpus": 0, "num_gpus": num_gpus, "max_restarts": -1, "max_concurrency": 10_000}
    # Ray would otherwise keep a record of every poll, at a cost in three processes.
    options["enable_task_events"] = False
    if node_id and num_gpus:
        options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(_reserve_gpu(name, node_id))
    elif node_id:
        options["label_selector"] = on_node(node_id)
    remote: Any = ray.remote(actor_class)
    remote = remote.options(name=name, namespace=NAMESPACE, lifetime="detached", get_if_exists=True, **options)
    return cast(T, _ActorProxy(name, remote.remote(*arguments), term))


def find(name: str, term: int | None = None) -> Any:
    """Returns a proxy of the named actor, or raises ValueError. With a `term`, its calls are fenced by that term."""
    return _ActorProxy(name, ray.get_actor(name, namespace=NAMESPACE), term)


def names() -> set[str]:
    return set(ray.util.list_named_actors())


def reservations() -> set[str]:
    """Returns the names of the placement groups that keep GPUs for owners. Each has its owner's name."""
    groups = ray.util.placement_group_table().values()
    return {group["name"] for group in groups if is_owner(group["name"]) and group["state"] != "REMOVED"}


def remove(name: str) -> None:
    """Kills the named actor and frees its GPU, if it has either."""
    with suppress(ValueError):  # There is no such actor.
        ray.kill(ray.get_actor(name, namespace=NAMESPACE))
    with suppress(ValueError):
        ray.util.remove_placement_group(ray.util.get_placement_group(name))


def _reserve_gpu(name: str, node_id: str) -> Any:
    with suppress(ValueError):
        return ray.util.get_placement_group(name)
    selectors = [on_node(node_id)]
    return ray.util.placement_group([{"GPU": 1}], name=name, lifetime="detached", bundle_label_selector=selectors)


class NodeActors:
    """Lets a gateway or an owner reach a node's actors, given the name of one of that node's owners."""

    async def owner(self, name: str) -> Any:
        return await _find_on_node(name)

    async def cache(self, owner: str) -> Any:
        return await _find_on_node(cache_name(owner))


async def _find_on_node(name: str) -> Any:
    try:
        return await asyncio.to_thread(find, name)
    except ValueError:
        raise Unavailable("node_unreachable", "That node has left the cluster, or has not joined yet.") from None


class _ActorProxy:
    """Makes an actor look like the plain async object that it wraps, so that `ledger.services.keys.find()` is one call.

    An error that the method raises arrives as itself, and the actor's death arrives as Unavailable. With a term, each
    call goes through the actor's `call_fenced`, which refuses a driver that has been superseded.
    """

    def __init__(self, name: str, handle: Any, term: int | None, *path: str) -> None:
        self._name, self._handle, self._term, self._path = name, handle, term, path

    def __reduce__(self) -> tuple[Any, ...]:
        return _ActorProxy, (self._name, self._handle, self._term, *self._path)

    def __getattr__(self, name: str) -> "_ActorProxy":
        return _ActorProxy(self._name, self._handle, self._term, *self._path, name)

    async def __call__(self, *arguments: object, **keywords: object) -> Any:
        method = ".".join(self._path)
        if self._term is not None or "." in method:  # Ray itself reaches only the actor's own methods.
            method, arguments = "call_fenced", (self._term, method, *arguments)
        try:
            return await getattr(self._handle, method).remote(*arguments, **keywords)
        except RayTaskError as error:
            raise error.cause from error
        except RayError as error:  # The call may or may not have run.
            what = self._name.partition(":")[0]
            raise Unavailable("restarting", f"Slotbook's {what} is restarting. Try again shortly.") from error
