"""Deploys, scales and removes the gateways, which are one Ray Serve application beside any others."""

import asyncio
import importlib
import logging
from collections.abc import Callable
from typing import NamedTuple

from ray import serve
from ray.exceptions import RayError

from cluster.common.errors import SlotbookError
from cluster.config.schema import Config
from cluster.deploy import proxy_limits, ray_internals
from cluster.deploy.node_identity import NodeIdentity

NAME = "slotbook"
DEPLOYMENT = "Gateway"

_APPLICATION = "serve_app.deployment"
"""This module is imported by its name, because `cluster` lies below `serve_app` and may not depend on it."""
_QUIET = {"log_level": "WARNING", "enable_access_log": False}


class GatewayReplicas(NamedTuple):
    """How many gateways Serve is to run, and how many it does."""

    wanted: int
    running: int
    unplaced: list[str]
    """The gateways with these actor names have no process yet."""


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
    running = sum(replica["state"] in ("RUNNING", "RECOVERING") for replica in deployment["replicas"])
    has_failed = application["status"] == "DEPLOY_FAILED" and not running
    # Serve leaves out what it has not set.
    unplaced = [r["actor_name"] for r in deployment["replicas"] if r["state"] == "STARTING" and not r.get("pid")]
    return None if has_failed else GatewayReplicas(deployment["target_num_replicas"], running, unplaced)


async def start(
    find_identity: Callable[[], NodeIdentity],
    config: Config,
    host: str,
    port: int,
    count: int | None,
    *,
    wait: bool = True,
) -> None:
    """Deploys `count` gateways, and starts Serve if needed. With no count there is one, which has no peers.

    Each gateway calls `find_identity` on its own node to learn that node's name and folders.
    """
    application = importlib.import_module(_APPLICATION).application(find_identity, config, count)
    target = serve.RunTarget(application, NAME, logging_config=_QUIET, external_scaler_enabled=count is not None)

    def deploy() -> None:
        if not ray_internals.serve_address():  # A Serve that runs already keeps its address, limits and logging.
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


async def kill_unplaced(unplaced: list[str]) -> None:
    """Kills surplus gateways that never started.

    Serve would wait a minute for each to stop gracefully, and Ray's autoscaler would launch a node for it meanwhile.
    """
    for name in unplaced:
        await asyncio.to_thread(ray_internals.kill_replica, name)


async def remove() -> None:
    """Deletes the gateways, and shuts Serve down too if no other application uses it."""
    if NAME in (found := await applications()):
        await asyncio.to_thread(serve.delete, NAME)
        if len(found) == 1:
            await asyncio.to_thread(serve.shutdown)
