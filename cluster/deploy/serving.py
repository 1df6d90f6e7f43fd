"""The gateways, as one Ray Serve application beside any others."""

import asyncio
import importlib
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve._private.common import DeploymentID
from ray.serve._private.constants import RAY_SERVE_ENABLE_DIRECT_INGRESS, SERVE_NAMESPACE
from ray.serve._private.exceptions import DeploymentIsBeingDeletedError
from ray.serve.context import _get_global_client

from cluster.common.errors import SlotbookError
from cluster.config.schema import Config
from cluster.deploy import proxy_limits
from cluster.deploy.node_identity import NodeIdentity

NAME = "slotbook"
DEPLOYMENT = "Gateway"

_APPLICATION = "serve_app.deployment"
_QUIET = {"log_level": "WARNING", "enable_access_log": False}


class GatewayReplicas(NamedTuple):
    wanted: int
    running: int
    unplaced: list[str]
    """The actors of those that have no process yet."""


def quiet_logs() -> None:
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)


async def address() -> tuple[str, int] | None:
    """Serve's, if it runs."""
    client = await asyncio.to_thread(_client)
    return (client.http_config.host, client.http_config.port) if client else None


async def applications() -> dict[str, str | None]:
    """Their route prefixes, by name."""
    return {name: application["route_prefix"] for name, application in (await _details()).items()}


async def gateways() -> GatewayReplicas | None:
    """None if Serve has none, or has given up starting them."""
    application = (await _details()).get(NAME)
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
    """With no count of gateways there is one, for good."""
    application = importlib.import_module(_APPLICATION).application(find_identity, config, count)
    target = serve.RunTarget(application, NAME, logging_config=_QUIET, external_scaler_enabled=count is not None)

    def deploy() -> None:
        if not _client():  # its address, its limits and its logging are everyone's
            serve.start(
                http_options={"host": host, "port": port, "keep_alive_timeout_s": proxy_limits.IDLE_WITHIN_S},
                controller_options={"runtime_env": {"env_vars": _proxy_environment(config)}},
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


def _proxy_environment(config: Config) -> dict[str, str]:
    """Returns settings for Serve's controller. Its proxies inherit them on every node, however Ray was started."""
    settings = proxy_limits.haproxy_environment(os.environ)
    # The hook imports Slotbook. A node without Slotbook's labels may lack that, and so may another application's
    # replica, which calls the hook when it has a port of its own.
    if not (config.cluster.node_labels or RAY_SERVE_ENABLE_DIRECT_INGRESS or proxy_limits.HOOK in os.environ):
        settings[proxy_limits.HOOK] = proxy_limits.PROXY_HOOK
    return settings


async def scale(count: int) -> None:
    with suppress(ValueError, DeploymentIsBeingDeletedError):  # the application is gone, or is going
        await _client()._controller.update_deployment_replicas.remote(DeploymentID(DEPLOYMENT, NAME), count)


async def kill_unplaced(unplaced: list[str]) -> None:
    """Serve would wait a minute for each to stop gracefully, and Ray's autoscaler launch a node for it meanwhile."""
    for name in unplaced:
        with suppress(ValueError):  # it is gone
            await asyncio.to_thread(lambda name: ray.kill(ray.get_actor(name, SERVE_NAMESPACE)), name)


async def remove() -> None:
    """Serve itself too, if nothing else uses it."""
    if NAME in (found := await applications()):
        await asyncio.to_thread(serve.delete, NAME)
        if len(found) == 1:
            await asyncio.to_thread(serve.shutdown)


async def _details() -> Any:
    client = await asyncio.to_thread(_client)
    return (await asyncio.to_thread(client.get_serve_details))["applications"] if client else {}


def _client() -> Any:
    return _get_global_client(raise_if_no_controller_running=False)
