"""What Ray says of its nodes, and running things on one of them."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar, cast

import ray
from ray._private.state import available_resources_per_node
from ray.autoscaler.sdk import request_resources
from ray.exceptions import RayError, RayTaskError

from cluster.common.errors import SlotbookError
from cluster.common.event_loop import within
from cluster.deploy import actors
from cluster.deploy.requirements import SETTINGS, NodeReport

T = TypeVar("T")

_RUN_WITHIN_S = 120


@dataclass(frozen=True)
class RayNode:
    id: str
    address: str
    labels: Mapping[str, str]
    gpus: int
    free_gpus: int
    is_head: bool

    def has(self, labels: Mapping[str, str]) -> bool:
        return labels.items() <= self.labels.items()


async def alive_nodes() -> list[RayNode]:
    nodes, free = await asyncio.to_thread(ray.nodes), await asyncio.to_thread(available_resources_per_node)
    return [
        RayNode(
            node["NodeID"],
            node["NodeManagerAddress"],
            node["Labels"],
            int(node["Resources"].get("GPU", 0)),
            int(free.get(node["NodeID"], {}).get("GPU", 0)),
            "node:__internal_head__" in node["Resources"],
        )
        for node in nodes
        if node["Alive"]
    ]


async def run_on(node: RayNode, function: Callable[..., T], *arguments: object) -> T:
    remote: Any = ray.remote(function)
    task = remote.options(num_cpus=0, max_retries=0, label_selector=actors.on_node(node.id)).remote(*arguments)
    try:
        return cast(T, await within(_RUN_WITHIN_S, task))
    except RayTaskError as error:
        raise error.cause from error
    except (RayError, TimeoutError) as error:
        ray.cancel(task)
        raise SlotbookError(f"The node {node.address} ran nothing for Slotbook ({type(error).__name__}).") from error


async def inspect_node(node: RayNode, probe: Path | None) -> NodeReport:
    names = SETTINGS

    def look() -> tuple[str, str | None, dict[str, str], bool]:
        """Ray sends a function such as this whole, so it runs where Slotbook is not installed."""
        import importlib.metadata
        import os
        import socket

        found = next(iter(importlib.metadata.distributions(name="slotbook")), None)
        settings = {name: os.environ[name] for name in names if name in os.environ}
        return socket.gethostname(), found.version if found else None, settings, bool(probe and probe.exists())

    host, installed, settings, sees_probe = await run_on(node, look)
    return NodeReport(f"{host} ({node.address})", installed, settings, sees_probe)


def release() -> str:
    return version("slotbook")


async def request_gpus(bundles: list[int], labels: Mapping[str, str]) -> None:
    """That the cluster have nodes for these numbers of GPUs, in use or not. It replaces the last such request."""
    selectors = [dict(labels)] * len(bundles) if labels else None
    await asyncio.to_thread(request_resources, None, [{"GPU": count} for count in bundles], selectors)
