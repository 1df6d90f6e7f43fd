"""Lists and inspects the nodes of an existing Ray cluster, runs functions on them, and asks for more."""

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

import ray
from ray.autoscaler.sdk import request_resources
from ray.exceptions import RayError, RayTaskError

from cluster.common.errors import SlotbookError
from cluster.common.event_loop import within
from cluster.config.schema import Config
from cluster.deploy import actors, ray_internals
from cluster.deploy.requirements import NodeReport

T = TypeVar("T")

_RUN_WITHIN_S = 120


@dataclass(frozen=True)
class RayNode:
    """A node as Ray describes it. Its GPUs include those that other programs have reserved."""

    id: str
    address: str
    labels: Mapping[str, str]
    gpus: int
    free_gpus: int
    is_head: bool

    def has(self, labels: Mapping[str, str]) -> bool:
        return labels.items() <= self.labels.items()


async def alive_nodes() -> list[RayNode]:
    nodes, free = await asyncio.to_thread(ray.nodes), await asyncio.to_thread(ray_internals.free_resources)
    return [
        RayNode(
            node["NodeID"],
            node["NodeManagerAddress"],
            node["Labels"],
            int(node["Resources"].get("GPU", 0)),
            int(free.get(node["NodeID"], {}).get("GPU", 0)),
            ray_internals.HEAD_RESOURCE in node["Resources"],
        )
        for node in nodes
        if node["Alive"]
    ]


async def run_on(node: RayNode, function: Callable[..., T], *arguments: object) -> T:
    """Runs a function once in one of the node's workers, and returns its result or raises its error."""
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
    """Finds out what is installed and set on a node, and whether it sees the head's `probe` file."""
    names = ray_internals.ADVISED_SETTINGS

    def read_node() -> tuple[str, str | None, dict[str, str], bool]:
        """Ray sends a nested function whole, so this one runs even where Slotbook is not installed."""
        import importlib.metadata
        import os
        import pkgutil
        import socket

        try:
            build = pkgutil.resolve_name("cluster.common.build:BUILD")
        except ImportError:
            build = next((found.version for found in importlib.metadata.distributions(name="slotbook")), None)
        settings = {name: os.environ[name] for name in names if name in os.environ}
        return socket.gethostname(), build, settings, bool(probe and probe.exists())

    host, installed, settings, sees_probe = await run_on(node, read_node)
    return NodeReport(f"{host} ({node.address})", installed, settings, sees_probe)


def cluster_warnings(reports: Sequence[NodeReport], config: Config) -> Iterator[str]:
    """Yields what the operator should change about the nodes, though Slotbook can run on them as they are."""
    longest_run = config.gateway.run_timeout
    advice = [(report.host, ray_internals.settings_advice(report.settings, longest_run)) for report in reports]
    for text in advice[0][1] if advice else ():
        if hosts := sorted({host for host, needed in advice if needed[text]}):
            more = f" and {len(hosts) - 5} more" if hosts[5:] else ""
            yield f"{text} on {', '.join(hosts[:5])}{more}."
    if not config.ledger.url and len({report.host for report in reports}) == 1:
        yield f"The log is in {config.cluster.state_dir}, and lasts only as long as that folder does."


async def request_gpus(bundles: list[int], labels: Mapping[str, str]) -> None:
    """Asks the autoscaler for nodes with these numbers of GPUs, in use or not. It replaces the last such request."""
    selectors = [dict(labels)] * len(bundles) if labels else None
    await asyncio.to_thread(request_resources, None, [{"GPU": count} for count in bundles], selectors)
