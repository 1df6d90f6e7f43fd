"""The gateways, as one Ray Serve application beside any others."""

import asyncio
import importlib
import logging
from collections.abc import Callable
from typing import Any

from ray import serve
from ray.serve._private.common import DeploymentID
from ray.serve.context import _get_global_client

from cluster.config import Config
from cluster.errors import SlotbookError
from cluster.nodes.home import Home

NAME = "slotbook"
DEPLOYMENT = "Gateway"

_APPLICATION = "serve_app.deployment"
_QUIET = {"log_level": "WARNING", "enable_access_log": False}


def hush() -> None:
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)


async def address() -> tuple[str, int] | None:
    """Serve's, if it runs."""
    client = await asyncio.to_thread(_client)
    return (client.http_config.host, client.http_config.port) if client else None


async def applications() -> dict[str, str | None]:
    """Their route prefixes, by name."""
    client = await asyncio.to_thread(_client)
    details = await asyncio.to_thread(client.get_serve_details) if client else {"applications": {}}
    return {name: application["route_prefix"] for name, application in details["applications"].items()}


async def start(find_home: Callable[[], Home], config: Config, host: str, port: int, gateways: int | None) -> None:
    """With no number of gateways there is one, for good."""
    application = importlib.import_module(_APPLICATION).application(find_home, config, gateways)

    def deploy() -> None:
        if not _client():  # its address and its logging are everyone's
            serve.start(http_options={"host": host, "port": port}, logging_config=_QUIET)
        serve.run(application, name=NAME, logging_config=_QUIET, external_scaler_enabled=gateways is not None)

    try:
        await asyncio.to_thread(deploy)
    except (RuntimeError, TimeoutError) as error:
        cause = str(error).strip().splitlines()[-1]
        raise SlotbookError(
            f"Ray Serve did not start: {cause} Free the address or cause named, and try again."
        ) from error


async def scale(gateways: int) -> bool:
    """Not while more than so many run: Serve would pick which to stop, and it picks first one that is only starting."""

    def running() -> int:
        states = serve.status().applications[NAME].deployments[DEPLOYMENT].replica_states
        return sum(count for state, count in states.items() if state in ("RUNNING", "RECOVERING"))

    if await asyncio.to_thread(running) > gateways:
        return False
    await _client()._controller.update_deployment_replicas.remote(DeploymentID(DEPLOYMENT, NAME), gateways)
    return True


async def remove() -> None:
    """Serve itself too, if nothing else uses it."""
    if NAME in (found := await applications()):
        await asyncio.to_thread(serve.delete, NAME)
        if len(found) == 1:
            await asyncio.to_thread(serve.shutdown)


def _client() -> Any:
    return _get_global_client(raise_if_no_controller_running=False)
