"""Names, starts, finds and removes Slotbook's actors.

Every actor call goes through the proxy here, so that the rest of the code sees plain async objects and Slotbook's own
errors. An actor's name says which node it is on, so that any driver can find or remove it.
"""

import asyncio
import pickle
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeVar, cast

import ray
from ray.exceptions import ActorDiedError, RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from cluster.common.build import BUILD, encode
from cluster.common.errors import SlotbookError, Unavailable
from cluster.deploy import ray_internals

NAMESPACE = "slotbook"
LEDGER = "ledger"

_REPLACED_WITHIN_S = 2
_POLL_EVERY_S = 0.02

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
    if node_id and is_owner(name):
        options["runtime_env"] = {"env_vars": ray_internals.CHILDREN_OUTLIVE}
    if node_id and num_gpus:
        options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(_reserve_gpu(name, node_id))
    elif node_id:
        options["label_selector"] = on_node(node_id)
    remote: Any = ray.remote(_shell_for(actor_class))
    remote = remote.options(name=name, namespace=NAMESPACE, lifetime="detached", get_if_exists=True, **options)
    return cast(T, _ActorProxy(_Connection(name, remote.remote(actor_class, *arguments)), term))


def _shell_for(actor_class: type) -> type:
    """Returns the class that Ray is given, which has the actor's name and passes calls on to it.

    Ray unpickles that class in every process that finds the actor, and looks each of its methods up there by name. So
    it must refer to nothing of Slotbook's, which a process of another build may lack.
    """

    def __init__(self: Any, inner: type, *arguments: object) -> None:
        self._inner = inner(*arguments)

    async def receive(self: Any, sender: str, is_for_any_build: bool, call: bytes) -> Any:
        return await self._inner.receive(sender, is_for_any_build, call)

    attributes = {"__init__": __init__, "receive": receive, "__module__": actor_class.__module__}
    return type(actor_class.__name__, (), attributes)


def find(name: str, term: int | None = None) -> Any:
    """Returns a proxy of the named actor, or raises ValueError. With a `term`, its calls are fenced by that term."""
    return _ActorProxy(_Connection(name, ray.get_actor(name, namespace=NAMESPACE)), term)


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


async def kill(name: str) -> None:
    """Kills the named actor, and waits until a replacement can have its name. Its GPU stays reserved for that one."""
    with suppress(ValueError):
        ray.kill(await asyncio.to_thread(ray.get_actor, name, NAMESPACE))
        while True:
            await asyncio.to_thread(ray.get_actor, name, NAMESPACE)
            await asyncio.sleep(_POLL_EVERY_S)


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


class LedgerOfOwner:
    """Finds the ledger only when a workspace needs it.

    An owner may restart while an upgrade replaces the ledger. And Ray imports an actor's code wherever its handle goes.
    """

    _found: Any = None

    async def workspace_end(self, booking_id: str, revision: str, /) -> datetime | None:
        self._found = self._found or await _find_on_node(LEDGER)
        return cast(datetime | None, await self._found.workspace_end(booking_id, revision))


async def _find_on_node(name: str) -> Any:
    try:
        return await asyncio.to_thread(find, name)
    except ValueError:
        raise Unavailable("node_unreachable", "That node has left the cluster, or has not joined yet.") from None


@dataclass
class _Connection:
    """Carries calls to whichever actor has a name, since an upgrade replaces each actor with one of another build."""

    name: str
    handle: Any
    is_other_build: bool = False

    async def call(self, *call: object) -> Any:
        if not hasattr(self.handle, "receive"):
            raise SlotbookError("A release before 0.4 is deployed here. To upgrade, first run its `slotbook undeploy`.")
        while True:
            handle, for_any_build = self.handle, self.is_other_build
            try:
                # Ray takes only keywords for a class that it cannot unpickle here, as may be so of one of 0.4.
                encoded = encode(call, for_any_build=for_any_build)
                reply = await handle.receive.remote(sender=BUILD, is_for_any_build=for_any_build, call=encoded)
            except ActorDiedError:
                # A ledger is replaced only once it takes no more calls, and the others' calls can be repeated.
                if not await self._follow_replacement(handle):
                    raise
            else:
                if reply is not None:
                    return pickle.loads(reply)
                self.is_other_build = True

    async def _follow_replacement(self, dead: Any) -> bool:
        """Switches to the actor that has taken over the name, and says whether there is one. A restart is none."""
        until_s = time.monotonic() + _REPLACED_WITHIN_S
        while time.monotonic() < until_s:
            with suppress(ValueError):
                if (found := await asyncio.to_thread(ray.get_actor, self.name, NAMESPACE)) == dead:
                    return False
                self.handle, self.is_other_build = found, False
                return True
            await asyncio.sleep(5 * _POLL_EVERY_S)
        return False


class _ActorProxy:
    """Makes an actor look like the plain async object that it wraps, so that `ledger.services.keys.find()` is one call.

    An error that the method raises arrives as itself, and the actor's death arrives as Unavailable. With a term, the
    actor refuses the calls of a driver that has been superseded.
    """

    def __init__(self, connection: _Connection, term: int | None, *path: str) -> None:
        self._connection, self._term, self._path = connection, term, path

    def __reduce__(self) -> tuple[Any, ...]:
        return _ActorProxy, (self._connection, self._term, *self._path)

    def __getattr__(self, name: str) -> "_ActorProxy":
        return _ActorProxy(self._connection, self._term, *self._path, name)

    async def __call__(self, *arguments: object, **keywords: object) -> Any:
        try:
            return await self._connection.call(self._term, ".".join(self._path), arguments, keywords)
        except RayTaskError as error:
            raise error.cause from error
        except RayError as error:  # The call may or may not have run.
            what = self._connection.name.partition(":")[0]
            raise Unavailable("restarting", f"Slotbook's {what} is restarting. Try again shortly.") from error
