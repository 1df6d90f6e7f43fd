"""Starts the Ray head of `slotbook up` inside this process. Nothing else in the product starts Ray."""

import logging
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from cluster.common.errors import SlotbookError
from cluster.common.paths import Paths
from cluster.common.ports import PortClaims
from cluster.common.processes import is_alive
from cluster.common.units import MIB
from cluster.deploy import lazy_dashboard, ray_internals


@dataclass(frozen=True)
class EmbeddedHead:
    """A running head, with the address of its dashboard."""

    dashboard: str
    vital: dict[str, psutil.Process]
    """Ray restarts no actor once one of these processes has died."""

    def lost(self) -> str | None:
        """Returns the name of a vital process that has died, if one has."""
        return next((name for name, process in self.vital.items() if not is_alive(process)), None)


@contextmanager
def embedded_head(paths: Paths, port: int, claims: PortClaims, *, gpus: int) -> Iterator[EmbeddedHead]:
    """Runs a head for the length of the block, under the settings of `ray_internals.ray_environment`.

    Those settings move HOME, so the workers are given the real one back.
    """
    assert "ray" not in sys.modules, "Ray was imported before its settings were in place"
    real_home = str(Path.home())
    for name in ("RAY_ADDRESS", "RAY_AUTH_TOKEN", "CUDA_VISIBLE_DEVICES"):
        os.environ.pop(name, None)  # Engines are given their GPUs by UUID.
    os.environ.update(ray_internals.ray_environment(paths))
    os.environ.update(ray_internals.port_environment(claims, port))
    os.chdir(paths.run)  # Ray puts the working directory on its workers' import path.
    import ray

    from cluster.deploy import serving

    serving.quiet_logs()
    listener = socket.create_server(("127.0.0.1", claims.first_free(range(8265, 8365), endpoint=port)))
    dashboard = "{}:{}".format(*listener.getsockname())
    try:
        start_dashboard = ray_internals.init_head(
            paths.run / "ray",
            dashboard,
            address="local",
            num_cpus=0,
            num_gpus=gpus,
            object_store_memory=80 * MIB,  # This is Ray's minimum, and no token passes through it.
            log_to_driver=False,
            logging_level=logging.ERROR,
            runtime_env={"env_vars": {"HOME": real_home}},
        )
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise SlotbookError(f"Ray did not start: {cause} Check free memory, and free space in /tmp.") from error
    else:
        children = psutil.Process().children()
        vital = {child.name(): child for child in children if child.name() in ray_internals.VITAL_PROCESSES}

        def start_safely() -> int:
            # Weeks may have passed, and without its file in HOME the dashboard would ask metadata addresses.
            os.environ.update(ray_internals.ray_environment(paths))
            return start_dashboard()

        lazy_dashboard.serve(listener, start_safely)
        yield EmbeddedHead(f"http://{dashboard}", vital)
    finally:
        ray.shutdown()  # This comes first, since a dashboard may be starting.
        os.environ["HOME"] = real_home
