"""The gateway as a Ray Serve deployment."""

from typing import Any

from ray import serve

from cluster import actors
from cluster.config import LedgerConfig
from cluster.ledger.stores import open_run_store
from cluster.paths import Paths


class _Ingress:
    def __init__(self, paths: Paths, ledger: LedgerConfig) -> None:
        self._paths = paths
        self._ledger = ledger

    async def __serve_build_asgi_app__(self) -> Any:
        # Built inside the replica, since an application with live state cannot be pickled.
        from serve_app.app import App
        from serve_app.gateway import Gateway

        gateway = Gateway(actors.find(actors.LEDGER), self._paths)
        return App(gateway, actors.Nodes(), open_run_store(self._ledger, self._paths.runs))


def application(paths: Paths, ledger: LedgerConfig) -> Any:
    deployment: Any = serve.deployment(
        serve.ingress()(_Ingress),
        name="Gateway",
        max_ongoing_requests=100_000,  # the gateway's own slots and queues are the bounds
        ray_actor_options={"num_cpus": 0},
        health_check_period_s=1,
    )
    return deployment.bind(paths, ledger)
