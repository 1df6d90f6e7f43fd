"""The driver of `slotbook deploy`, which runs as a job on an existing Ray cluster.

The command calls `connect`, `inspect` and `drive`, in that order. Everything that the driver starts
outlives it, so serving goes on without it and the next driver takes over where it stopped.
"""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import ray

from cluster.common import files
from cluster.common.build import BUILD
from cluster.common.errors import SlotbookError, Superseded, Unavailable, explain
from cluster.common.paths import Paths
from cluster.config.models import ModelConfig
from cluster.config.schema import Config
from cluster.config.source import HubSource, parse_source
from cluster.control.plane.actor import Ledger
from cluster.deploy import actors, node_actors, ray_nodes, requirements, serving, upgrade
from cluster.deploy.driver import Driver
from cluster.deploy.gateway_keeper import GatewayKeeper
from cluster.deploy.node_agent import sample_devices
from cluster.deploy.node_identity import NodeIdentity, register_node, unregister_node
from cluster.deploy.node_manager import NodeManager
from cluster.deploy.ray_nodes import RayNode
from cluster.models.prepare import inspect_for
from cluster.models.store import ModelStore

logger = logging.getLogger(__name__)

_NODES_EVERY_S = 0.5
_GATEWAYS_EVERY_S = 1
_LEDGER_WITHIN_S = 120


@dataclass(frozen=True)
class InspectedCluster:
    """A Ray cluster that was found to have what Slotbook needs."""

    head: RayNode
    identity: NodeIdentity
    """The ledger runs under the head's name, and in its folders."""
    probe: Path | None
    """Every node must see this file in the state directory. It is None if the log is in a bucket."""
    warnings: list[str]


@contextmanager
def connect() -> Iterator[str | None]:
    """Connects to the running cluster, and gives the address of Ray's dashboard if it has one."""
    serving.quiet_logs()
    try:  # Given an address, Ray starts no cluster of its own.
        address = os.environ.get("RAY_ADDRESS") or "auto"
        context = ray.init(address, namespace=actors.NAMESPACE, log_to_driver=False, logging_level=logging.ERROR)
    except ConnectionError:
        raise SlotbookError(
            "There is no Ray cluster here. Submit this command to one with `ray job submit --`, or use `slotbook up`."
        ) from None
    try:
        yield f"http://{context.dashboard_url}" if context.dashboard_url else None
    finally:
        ray.shutdown()


async def inspect(config: Config) -> InspectedCluster:
    """Checks the cluster and the configuration, and raises an error that names all that is missing.

    A refusal leaves a running deployment as it was.
    """
    nodes, labels = await ray_nodes.alive_nodes(), config.cluster.node_labels
    head = next(node for node in nodes if node.is_head)
    if head.id != ray.get_runtime_context().get_node_id():
        raise SlotbookError("The driver must run on the head. Submit it with `ray job submit`, asking no resources.")
    if not head.has(labels):
        wanted = ",".join(f"{name}={value}" for name, value in labels.items())
        raise SlotbookError(
            f"The head lacks cluster.node_labels, and the ledger runs there. Give it --labels {wanted}."
        )
    prefixes = await serving.applications()
    if rival := next((name for name, prefix in prefixes.items() if prefix == "/" and name != serving.NAME), None):
        raise SlotbookError(f"The Serve application {rival!r} has the route prefix /, which Slotbook needs. Move it.")
    known = await (await _ledger()).session.models_before(config) if is_deployed() else ()
    probe = _write_probe(config) if config.cluster.state_dir and not config.ledger.url else None
    usable = [node for node in nodes if node.has(labels)]
    reports = await asyncio.gather(*(ray_nodes.inspect_node(node, probe) for node in usable), return_exceptions=True)
    # A node that does not answer may be dying. It is inspected again when it joins.
    answered = [report for report in reports if isinstance(report, requirements.NodeReport)]
    if missing := requirements.missing(answered, BUILD, config):
        raise SlotbookError(" ".join(["The cluster lacks what Slotbook needs.", *missing]))
    identity = await ray_nodes.run_on(head, register_node, config.cluster)
    has_gpus = bool(config.cluster.autoscale or config.rent) or any(node.gpus for node in usable)
    _inspect_models([model for model in config.models if model not in known], config, identity, has_gpus=has_gpus)
    return InspectedCluster(head, identity, probe, list(ray_nodes.cluster_warnings(answered, config)))


def _inspect_models(models: Sequence[ModelConfig], config: Config, identity: NodeIdentity, *, has_gpus: bool) -> None:
    """Checks the metadata of hub models. A local source is left to the nodes, since the head may not have it."""
    store = ModelStore(identity.paths.models, config.cache)
    devices = sample_devices(identity.node, config.cluster, has_gpus=has_gpus)
    for model in models:
        if model.min_replicas and model.source and isinstance(parse_source(model.source), HubSource):
            inspect_for(store, model, devices)


def _write_probe(config: Config) -> Path:
    """Writes a file in the state directory. A node that sees it has mounted the same folder as the head."""
    probe = Paths.find(Path(config.cluster.state_dir or "")).state / "probes" / ray.get_runtime_context().get_node_id()
    probe.parent.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    files.replace(probe, b"")
    return probe


def is_deployed() -> bool:
    return actors.LEDGER in actors.names()


async def drive(
    cluster: InspectedCluster,
    config: Config,
    config_file: str,
    operator_sha256: str | None,
    on_ready: Callable[[], None],
) -> None:
    """Takes over from any earlier driver, and then runs the nodes, the gateways and the reconciler.

    It ends only by raising Superseded, or the reason why Slotbook must stop.
    """
    await upgrade.replace_ledger(await _ledger(), config.ledger, cluster.identity)
    handover = await (await _ledger()).session.take_over(config, operator_sha256, config_file)
    ledger: Ledger = actors.find(actors.LEDGER, handover.term)
    manager = NodeManager(ledger, handover, config, cluster.probe)
    await manager.adopt()
    if handover.was_autoscaling and not config.cluster.autoscale:
        await ray_nodes.request_gpus([], {})
    driver = Driver(config, ledger, manager.clients, handover.observed)
    gateways = GatewayKeeper(ledger, config, manager)

    async def serve() -> None:
        await manager.until_settled()
        await manager.upgrade()
        await gateways.deploy()
        tasks.create_task(_repeat(gateways.step, _GATEWAYS_EVERY_S))
        await gateways.until_upgraded()
        await driver.until_ready()
        on_ready()
        while not driver.fatal:
            await asyncio.sleep(1)
        raise SlotbookError(driver.fatal)

    try:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(_repeat(manager.step, _NODES_EVERY_S))
            tasks.create_task(_reconcile(driver, manager, at_once=bool(manager.size)))
            tasks.create_task(serve())
    except* SlotbookError as errors:
        raise errors.exceptions[0] from None


async def _reconcile(driver: Driver, manager: NodeManager, *, at_once: bool) -> None:
    """Runs the reconciler. In a new cluster it first waits for all nodes, or the quickest would get every engine."""
    if not at_once:
        await manager.until_settled()
    await driver.reconciler.run()


async def _repeat(step: Callable[[], Awaitable[None]], every_s: float) -> None:
    """Runs `step` for ever. It logs errors and carries on, unless a newer driver has taken over."""
    while True:
        try:
            await step()
        except Superseded:
            raise
        except Exception as error:
            logger.warning("Could not follow Ray's nodes. %s", explain(error))
        await asyncio.sleep(every_s)


async def remove(config: Config) -> None:
    """Removes Slotbook from the cluster. It drains first, so that running requests finish and all usage is recorded."""
    if is_deployed():
        try:
            await _wind_down(config)
        except SlotbookError as error:
            logger.warning("It is removed without draining. %s", error)
            if config.rent:
                logger.warning("Any machine named rent-* runs until its timeout, unless you stop it.")
    await serving.remove()
    used = {actors.node_of(name) for name in actors.names()}
    for name in actors.names() | actors.reservations():
        actors.remove(name)
    if config.cluster.autoscale:
        await ray_nodes.request_gpus([], {})
    nodes = [node for node in await ray_nodes.alive_nodes() if node.id in used or node.has(config.cluster.node_labels)]
    cleanups = (ray_nodes.run_on(node, unregister_node, config.cluster) for node in nodes)
    await asyncio.gather(*cleanups, return_exceptions=True)


async def _wind_down(config: Config) -> None:
    """Supersedes the running driver, drains the gateways and stops the engines."""
    handover = await (await _ledger()).begin_removal()
    manager = NodeManager(ledger := actors.find(actors.LEDGER, handover.term), handover, config, None)
    await manager.adopt()
    driver = Driver(config, ledger, manager.clients, handover.observed)
    await driver.drain()
    await driver.stop()


async def _ledger() -> node_actors.Ledger:
    """Returns the ledger once it answers, since Ray may be restarting it."""
    ledger: node_actors.Ledger = actors.find(actors.LEDGER)
    with suppress(TimeoutError):
        async with asyncio.timeout(_LEDGER_WITHIN_S):
            while is_deployed():
                with suppress(Unavailable):
                    await ledger.build()
                    return ledger
                await asyncio.sleep(0.2)
    raise SlotbookError("The ledger does not answer. The head's logs/ledger.jsonl, or Ray's dashboard, says why.")
