"""The commands `slotbook deploy` and `slotbook undeploy`, which run as jobs on an existing Ray cluster."""

import asyncio
from pathlib import Path

from cluster.cli.ledger_work import open_for_serving
from cluster.cli.local_server import LocalServer, client_url
from cluster.cli.output import log_to_terminal, note, say
from cluster.common.errors import Superseded
from cluster.common.paths import expand_user
from cluster.common.ports import PortClaims
from cluster.config.file import load_config
from cluster.config.schema import Config
from cluster.config.secrets import require_secrets
from cluster.control.provider_keys import PROVIDER_KEYS
from cluster.deploy import deployed, node_actors, preflight, serving, state_dir
from cluster.protocol.callers import sha256


def deploy(config_file: Path) -> None:
    config = load_config(config_file)
    log_to_terminal()
    with deployed.connect() as dashboard:
        try:
            asyncio.run(_deploy(config, str(expand_user(config_file).absolute()), dashboard))
        except Superseded:
            note("A newer driver has taken over, or Slotbook is being removed.")


def undeploy(config_file: Path) -> None:
    config = load_config(config_file)
    log_to_terminal()
    with deployed.connect():
        asyncio.run(deployed.remove(config))
    say("Slotbook is removed from this cluster. Its log and its cached models are kept.")


async def _deploy(config: Config, config_file: str, dashboard: str | None) -> None:
    """Checks the cluster, starts the ledger unless an earlier driver has, and drives until it is superseded."""
    cluster = await deployed.inspect(config)
    for warning in cluster.warnings:
        note(f"Warning: {warning}")
    host, port = await serving.address() or (config.cluster.host, config.cluster.port)
    paths, url = cluster.identity.paths, client_url(host, port)
    if deployed.is_deployed():
        operator_key, key_source = state_dir.operator_key(paths, make=False)
    else:
        if await serving.address():
            note("Warning: Ray Serve already runs, so Slotbook cannot limit how long its proxies wait for a request.")
        else:
            preflight.require_free_port(host, port, "cluster.host", "cluster.port")
        if config.tls:
            with PortClaims() as claims:
                preflight.claim_tls_port(config.tls, claims, port)
        state = open_for_serving(config, paths)
        require_secrets(config, config.models, state[PROVIDER_KEYS])
        has_key = state.status.operator_key is not None
        del state  # It may be large, and the driver runs for long.
        operator_key, key_source = state_dir.operator_key(paths, make=not has_key)
        server = LocalServer(url, str(paths.state), cluster.identity.raylet_pid)
        boot = server.register(paths.run, operator_key, node=cluster.identity.node, dashboard=dashboard)
        node_actors.start_ledger(config, boot, cluster.identity)
    greeting = (
        f"Slotbook is ready.\n\n  Endpoint        {url}/v1, and that port on each of its nodes\n"
        f"  Console         {url}/console\n  Operator's key  {key_source}\n\n"
        "If this job stops, serving goes on, but no booking starts. `slotbook undeploy` removes everything."
    )
    await deployed.drive(cluster, config, config_file, operator_key and sha256(operator_key), lambda: say(greeting))
