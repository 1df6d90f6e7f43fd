"""Deploys, scales and removes the gateways, which are one Ray Serve application beside any others."""

import asyncio
import importlib
import logging
import math
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ray import serve
from ray.exceptions import RayError

from cluster.common.build import BUILD
from cluster.common.errors import SlotbookError
from cluster.config.schema import Config
from cluster.deploy import proxy_limits, ray_internals
from cluster.deploy.node_identity import NodeIdentity

NAME = ray_internals.APPLICATION
DEPLOYMENT = "Gateway"
STOP_WITHIN_S = 60
"""A gateway has this long to stop, unless an upgrade replaces it, which lets it finish its streams."""

_APPLICATION = "serve_app.deployment"
"""This module is imported by its name, because `cluster` lies below `serve_app` and may not depend on it."""
_QUIET = {"log_level": "WARNING", "enable_access_log": False}


class GatewayReplicas(NamedTuple):
    """How many gateways Serve is to run, and how many it does."""

    wanted: int
    running: int
    unplaced: list[str]
    """The gateways with these actor names have no process yet."""
    stopping: list[str]
    """These are being stopped for any other reason than an upgrade."""
    outdated: int
    """This many gateways have yet to be replaced by this build's, or to finish their streams."""
    is_this_build: bool
    """Serve has been told to run this build."""
    failure: str | None
    """Serve has given up replacing the gateways for this reason, and keeps those that it has."""


def one_per_node() -> dict[str, float]:
    """Returns the resources with which each node gets one gateway of a deployment.

    Serve's `max_replicas_per_node` would also keep a gateway from starting beside the one that it is to replace. The
    resource's name also records which build was deployed, and when, since Serve does not.
    """
    return {ray_internals.resource_of_every_node(f"{NAME}:{BUILD}:{time.time()}"): 1}


def quiet_logs() -> None:
    """Keeps Serve's routine messages off the operator's terminal."""
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)


async def address() -> tuple[str, int] | None:
    """Returns the host and port of Serve's proxies, or None if Serve does not run."""
    return await asyncio.to_thread(ray_internals.serve_address)


async def applications() -> dict[str, str | None]:
    """Returns the route prefix of each Serve application, by its name."""
    details = await asyncio.to_thread(ray_internals.serve_applications)
    return {name: application["route_prefix"] for name, application in details.items()}


async def gateways() -> GatewayReplicas | None:
    """Counts the gateways. It returns None if Serve has none, or has given up starting them."""
    application = (await asyncio.to_thread(ray_internals.serve_applications)).get(NAME)
    if not application:
        return None
    deployment = application["deployments"].get(DEPLOYMENT, {"target_num_replicas": 0, "replicas": []})
    replicas, has_failed = deployment["replicas"], application["status"] == "DEPLOY_FAILED"
    if not (running := sum(replica["state"] in ("RUNNING", "RECOVERING") for replica in replicas)) and has_failed:
        return None
    # Serve leaves out what it has not set.
    unplaced = [r["actor_name"] for r in replicas if r["state"] == "STARTING" and not r.get("pid")]
    resources = deployment.get("deployment_config", {}).get("ray_actor_options", {}).get("resources", {})
    deployed_s = max((float(name.rpartition(":")[2]) for name in resources if f":{BUILD}:" in name), default=math.inf)
    current = [replica for replica in replicas if replica["start_time_s"] >= deployed_s]
    return GatewayReplicas(
        deployment["target_num_replicas"],
        running,
        unplaced,
        stopping=[replica["actor_name"] for replica in current if replica["state"] == "STOPPING"],
        outdated=len(replicas) - len(current),
        is_this_build=math.isfinite(deployed_s),
        failure=deployment.get("message", "").strip().rpartition("\n")[2] if has_failed else None,
    )


async def start(
    find_identity: Callable[[], NodeIdentity], config: Config, count: int | None, *, wait: bool = True
) -> None:
    """Deploys `count` gateways, and starts Serve if needed. With no count there is one, with no peers or proxy.

    Each gateway calls `find_identity` on its own node to learn that node's name and folders.
    """
    application = importlib.import_module(_APPLICATION).application(find_identity, config, count)
    target = serve.RunTarget(application, NAME, logging_config=_QUIET, external_scaler_enabled=count is not None)

    def deploy() -> None:
        if count is None:
            serve.start(proxy_location="Disabled", logging_config=_QUIET)
        elif not ray_internals.serve_address():  # A Serve that runs already keeps its address, limits and logging.
            host, port = config.cluster.host, config.cluster.port
            environment = ray_internals.controller_environment(on_every_node=not config.cluster.node_labels)
            serve.start(
                http_options={"host": host, "port": port, "keep_alive_timeout_s": proxy_limits.IDLE_WITHIN_S},
                controller_options={"runtime_env": {"env_vars": environment}},
                logging_config=_QUIET,
            )
        serve.run_many([target], wait_for_applications_running=wait)

    try:
        await asyncio.to_thread(deploy)
    except (RuntimeError, TimeoutError, RayError) as error:
        cause = str(error).strip().splitlines()[-1]
        raise SlotbookError(
            f"Ray Serve did not start: {cause} Free the address or cause named, and try again."
        ) from error


async def kill(actor_names: Iterable[str]) -> None:
    for name in actor_names:
        await asyncio.to_thread(ray_internals.kill_replica, name)


async def remove() -> None:
    """Deletes the gateways, and shuts Serve down too if no other application uses it."""
    if NAME in (found := await applications()):
        deleting, until_s = asyncio.create_task(asyncio.to_thread(serve.delete, NAME)), time.monotonic() + 45
        while not deleting.done():  # Serve gives up after a minute, though it lets a gateway take far longer to stop.
            await asyncio.wait([deleting], timeout=1)
            await kill(await _actor_names() if time.monotonic() > until_s else ())
        await deleting
        if len(found) == 1:
            await asyncio.to_thread(serve.shutdown)


async def _actor_names() -> list[str]:
    deployments = (await asyncio.to_thread(ray_internals.serve_applications)).get(NAME, {}).get("deployments", {})
    return [replica["actor_name"] for deployment in deployments.values() for replica in deployment["replicas"]]
