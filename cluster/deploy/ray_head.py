"""The embedded Ray head. Nothing else starts Ray, and `ray_environment` holds every setting that it needs."""

import logging
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path

import psutil

from cluster.common import files
from cluster.common.errors import SlotbookError
from cluster.common.paths import Paths
from cluster.common.ports import PortClaims
from cluster.common.processes import is_alive
from cluster.common.units import MIB
from cluster.deploy.proxy_limits import HOOK, PROXY_HOOK
from cluster.deploy.requirements import longest_silence_s

_VITAL = ("gcs_server", "raylet")
_FAST_PATH_HOOK = "serve_app.serve_hook:middlewares"
_GATEWAY_PORTS = 100


@dataclass(frozen=True)
class EmbeddedHead:
    dashboard: str
    vital: dict[str, psutil.Process]
    """Ray's processes without which no actor comes back."""

    def lost(self) -> str | None:
        return next((name for name, process in self.vital.items() if not is_alive(process)), None)


def has_fast_path(host: str) -> bool:
    """Ray ships HAProxy for Linux only, and it dials gateways at 127.0.0.1 while they listen on `host`."""
    return sys.platform == "linux" and host in ("127.0.0.1", "0.0.0.0")


def ray_environment(paths: Paths, host: str, longest_run: timedelta) -> dict[str, str]:
    """Ray reads these when it is first imported."""
    home = paths.run / "home"
    files.replace(home / "ray_bootstrap_config.yaml", b"{}\n")
    if not paths.ray_token.exists():
        files.replace(paths.ray_token, secrets.token_hex(32).encode())
    proxy = paths.run  # HAProxy's sockets, whose paths must be short
    return {
        # Without that file in its HOME, Ray asks cloud metadata addresses where it is, statistics or not.
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        # Despite its name, this keeps a Linux node on loopback.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # Two of Serve's listeners bind every interface all the same.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(paths.ray_token),
        "GRPC_VERBOSITY": "ERROR",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        # An engine that fills the node's memory is not the fault of the ledger or the gateway.
        "RAY_memory_monitor_refresh_ms": "0",
        # The head offers Ray no CPUs, and would otherwise start only one actor a second.
        "RAY_worker_maximum_startup_concurrency": "16",
        # By default workers, and so the gateway and the engines, yield to every other program on the machine.
        "RAY_worker_niceness": "0",
        # By default Serve kills a proxy that takes 15 s to start, as one does on a busy machine, and the start fails.
        "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
        # The fast path. Without HAProxy, Serve's own proxy takes the public port.
        "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
        "RAY_SERVE_ENABLE_HA_PROXY": str(int(has_fast_path(host))),
        "RAY_SERVE_ENABLE_DIRECT_INGRESS": str(int(has_fast_path(host))),
        HOOK: _FAST_PATH_HOOK if has_fast_path(host) else PROXY_HOOK,
        # One thread outruns the gateway. For metrics of its own, HAProxy has Python parse a line per request.
        "RAY_SERVE_HAPROXY_NBTHREAD": "1",
        "RAY_SERVE_HAPROXY_METRICS_ENABLED": "0",
        "RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S": str(int(longest_run.total_seconds()) + 60),
        "RAY_SERVE_HAPROXY_TIMEOUT_CLIENT_S": str(int(longest_run.total_seconds()) + 3600),
        "RAY_SERVE_HAPROXY_TIMEOUT_SERVER_S": str(longest_silence_s(longest_run)),
        # Defaults that two installations on one machine would share, and so mix their traffic.
        "RAY_SERVE_HAPROXY_CONFIG_FILE_LOC": str(proxy / "haproxy.cfg"),
        "RAY_SERVE_HAPROXY_SERVER_STATE_BASE": str(proxy),
        "RAY_SERVE_HAPROXY_SERVER_STATE_FILE": str(proxy / "state"),
        "RAY_SERVE_HAPROXY_SOCKET_PATH": str(proxy / "admin"),
        "RAY_SERVE_HAPROXY_EXPORTER_SOCKET_PATH": str(proxy / "export"),
        "RAY_SERVE_HAPROXY_METRICS_SOCKET_PATH": str(proxy / "metrics"),
        # Its default is UDP, for which HAProxy opens a socket on every interface.
        "RAY_SERVE_HAPROXY_LOG_TARGET": str(proxy / "syslog"),
    }


def port_environment(claims: PortClaims, endpoint: int) -> dict[str, str]:
    """Claims a port for each listener of Ray's whose default two installations on one machine would share."""
    first_free = partial(claims.first_free, endpoint=endpoint)
    # A gateway that is replaced gets the next port of a range. In a shared range, HAProxy could pass requests to
    # another installation's gateway, which had taken the port of one that died.
    gateways = first_free(range(30_000, 32_700, _GATEWAY_PORTS))
    ports = {
        "RAY_SERVE_DIRECT_INGRESS_MIN_HTTP_PORT": gateways,
        "RAY_SERVE_DIRECT_INGRESS_MAX_HTTP_PORT": gateways + _GATEWAY_PORTS,
        "RAY_SERVE_FALLBACK_PROXY_HTTP_PORT": first_free(range(20_000, 20_100)),
        "RAY_SERVE_HAPROXY_METRICS_PORT": first_free(range(9101, 9201)),
        "AUTOSCALER_METRIC_PORT": first_free(range(44_217, 44_317)),
        "DASHBOARD_METRIC_PORT": first_free(range(44_227, 44_327)),
    }
    # By default a port rests for longer than the longest run, and a gateway that kept failing would use the range up.
    return {name: str(port) for name, port in ports.items()} | {"RAY_SERVE_PORT_QUARANTINE_S": "60"}


@contextmanager
def embedded_head(
    paths: Paths, host: str, port: int, claims: PortClaims, *, gpus: int, longest_run: timedelta
) -> Iterator[EmbeddedHead]:
    assert "ray" not in sys.modules, "Ray was imported before its settings were in place"
    real_home = str(Path.home())
    for name in ("RAY_ADDRESS", "RAY_AUTH_TOKEN", "CUDA_VISIBLE_DEVICES"):
        os.environ.pop(name, None)  # engines are given their GPUs by UUID
    os.environ.update(ray_environment(paths, host, longest_run) | port_environment(claims, port))
    os.chdir(paths.run)  # Ray puts this folder on its workers' import path
    import ray
    from ray._private import parameter

    from cluster.deploy import serving

    serving.quiet_logs()
    # `ray.init` has no argument for the port of the dashboard's agent, which is otherwise always 52365.
    parameter.RayParams = partial(parameter.RayParams, dashboard_agent_listen_port=0)  # type: ignore[misc, assignment]
    try:
        context = ray.init(
            address="local",
            num_cpus=0,
            num_gpus=gpus,
            object_store_memory=80 * MIB,  # the least that Ray takes: no token passes through it
            include_dashboard=True,
            dashboard_host="127.0.0.1",
            dashboard_port=claims.first_free(range(8265, 8365), endpoint=port),
            log_to_driver=False,
            logging_level=logging.ERROR,
            runtime_env={"env_vars": {"HOME": real_home}},
            _temp_dir=str(paths.run / "ray"),
        )
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise SlotbookError(f"Ray did not start: {cause} Check free memory, and free space in /tmp.") from error
    else:
        vital = {child.name(): child for child in psutil.Process().children() if child.name() in _VITAL}
        yield EmbeddedHead(f"http://{context.dashboard_url}", vital)
    finally:
        os.environ["HOME"] = real_home
        ray.shutdown()
