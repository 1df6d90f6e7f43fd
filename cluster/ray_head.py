"""The embedded Ray head. Nothing else starts Ray, and `ray_environment` holds every setting that it needs."""

import logging
import os
import secrets
import socket
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import psutil

from cluster import files
from cluster.errors import SlotbookError
from cluster.nodes.checks import longest_silence_s
from cluster.paths import Paths
from cluster.processes import is_alive
from cluster.units import MIB

_VITAL = ("gcs_server", "raylet")
_HOOK = "serve_app.serve_hook:middlewares"


@dataclass(frozen=True)
class Head:
    dashboard: str
    vital: dict[str, psutil.Process]
    """Ray's processes without which no actor comes back."""

    def lost(self) -> str | None:
        return next((name for name, process in self.vital.items() if not is_alive(process)), None)


def has_fast_path(host: str) -> bool:
    """Ray ships HAProxy for Linux only, and it dials gateways at 127.0.0.1 while they listen on `host`."""
    return sys.platform == "linux" and host in ("127.0.0.1", "0.0.0.0")


def ray_environment(paths: Paths, host: str, port: int, longest_run: timedelta) -> dict[str, str]:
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
        **({"RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": _HOOK} if has_fast_path(host) else {}),
        # One thread outruns the gateway. For metrics of its own, HAProxy has Python parse a line per request.
        "RAY_SERVE_HAPROXY_NBTHREAD": "1",
        "RAY_SERVE_HAPROXY_METRICS_ENABLED": "0",
        "RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S": str(int(longest_run.total_seconds()) + 60),
        "RAY_SERVE_HAPROXY_TIMEOUT_CLIENT_S": str(int(longest_run.total_seconds()) + 3600),
        "RAY_SERVE_HAPROXY_TIMEOUT_SERVER_S": str(longest_silence_s(longest_run)),
        # Defaults that two installations on one machine would share, and so mix their traffic.
        "RAY_SERVE_HAPROXY_METRICS_PORT": str(_free_port(9101, port)),
        "RAY_SERVE_FALLBACK_PROXY_HTTP_PORT": str(_free_port(20_000 + zlib.crc32(bytes(paths.state)) % 9_000, port)),
        "RAY_SERVE_HAPROXY_CONFIG_FILE_LOC": str(proxy / "haproxy.cfg"),
        "RAY_SERVE_HAPROXY_SERVER_STATE_BASE": str(proxy),
        "RAY_SERVE_HAPROXY_SERVER_STATE_FILE": str(proxy / "state"),
        "RAY_SERVE_HAPROXY_SOCKET_PATH": str(proxy / "admin"),
        "RAY_SERVE_HAPROXY_EXPORTER_SOCKET_PATH": str(proxy / "export"),
        "RAY_SERVE_HAPROXY_METRICS_SOCKET_PATH": str(proxy / "metrics"),
        # Its default is UDP, for which HAProxy opens a socket on every interface.
        "RAY_SERVE_HAPROXY_LOG_TARGET": str(proxy / "syslog"),
    }


@contextmanager
def embedded_head(paths: Paths, host: str, port: int, *, gpus: int, longest_run: timedelta) -> Iterator[Head]:
    assert "ray" not in sys.modules, "Ray was imported before its settings were in place"
    real_home = str(Path.home())
    for name in ("RAY_ADDRESS", "RAY_AUTH_TOKEN", "CUDA_VISIBLE_DEVICES"):
        os.environ.pop(name, None)  # engines are given their GPUs by UUID
    os.environ.update(ray_environment(paths, host, port, longest_run))
    os.chdir(paths.run)  # Ray puts this folder on its workers' import path
    import ray

    from cluster import serving

    serving.hush()
    try:
        context = ray.init(
            address="local",
            num_cpus=0,
            num_gpus=gpus,
            object_store_memory=80 * MIB,  # the least that Ray takes: no token passes through it
            include_dashboard=True,
            dashboard_host="127.0.0.1",
            dashboard_port=_free_port(8265, port),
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
        yield Head(f"http://{context.dashboard_url}", vital)
    finally:
        os.environ["HOME"] = real_home
        ray.shutdown()


def _free_port(first: int, endpoints: int) -> int:
    """Not one that the system picks: it would soon hand the same one to a worker of Ray's."""
    for port in (port for port in range(first, first + 100) if port != endpoints):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise SlotbookError(f"Ray needs a free port from {first} to {first + 99}. Free one of them.")
