"""Everything that Slotbook uses of Ray and that is not Ray's public API, gathered to make an upgrade of Ray safe.

That covers private modules and attributes, undocumented hooks, environment variables, and the text of Serve's HAProxy
template. tests/cluster/deploy/test_ray_internals.py checks each against the installed Ray, and that no other source
file names one.

Importing this module does not import Ray, because Ray reads its environment once, when it is first imported.
"""

import math
import os
import secrets
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from cluster.common import files
from cluster.common.paths import Paths
from cluster.common.ports import PortClaims
from cluster.deploy.proxy_answers import API_PATHS, NO_GATEWAY, RETRY_AFTER_S, SERVES_STATUSES
from cluster.deploy.proxy_limits import HEADERS_WITHIN_S, OPEN_FILES

APPLICATION = "slotbook"
"""Serve knows the gateways by this name."""
HEAD_RESOURCE = "node:__internal_head__"
"""Only the head node has this resource."""
VITAL_PROCESSES = ("gcs_server", "raylet")
"""Ray restarts no actor once one of its processes with these names has died."""
SERVES_OWN_PATHS = "/-/"
"""Serve answers its health checks under this path, on a replica's own port."""
INLINE_REPLIES = {"RAY_max_direct_call_object_size": str(1 << 20)}
"""This setting of a gateway keeps its replies out of the object store.

A replica's first reply to Serve is over Ray's limit of 100 KB, so it would lie in its node's store until the controller
next collects garbage, and Ray's autoscaler ends no node that holds an object.
"""
CHILDREN_OUTLIVE = {"RAY_kill_child_processes_on_worker_exit": "0"}
"""This setting of an owner keeps Ray from ending its engines with it, so that its replacement can adopt them."""
LOOPBACK_WORKER = """
import json, signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
node = Node(RayParams(**json.loads(sys.argv[1])), head=False)
print("Ray runtime started", flush=True)
signal.pause()
"""
"""The load tests start a worker node with this program, because `ray start` starts none under `LOOPBACK_ONLY`."""

LOOPBACK_ONLY = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
HOOK = "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH"
PROXY_HOOK = "serve_app.serve_hook:limit_connections"
METRICS_PORT = "RAY_SERVE_HAPROXY_METRICS_PORT"
FALLBACK_PROXY_PORT = "RAY_SERVE_FALLBACK_PROXY_HTTP_PORT"
WORKER_PROXY_PORT = "RAY_SERVE_WORKER_PROXY_HTTP_PORT"

_CONTROLLER_HOOK = "RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH"
_THROUGHPUT = "RAY_SERVE_THROUGHPUT_OPTIMIZED"
_HAPROXY = "RAY_SERVE_ENABLE_HA_PROXY"
_DIRECT_INGRESS = "RAY_SERVE_ENABLE_DIRECT_INGRESS"
_HARD_STOP = "RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S"
_SERVER_TIMEOUT = "RAY_SERVE_HAPROXY_TIMEOUT_SERVER_S"
_BALANCE = "RAY_SERVE_HAPROXY_BALANCE_ALGORITHM"
_MAXCONN = "RAY_SERVE_HAPROXY_MAXCONN"
_NICENESS = "RAY_worker_niceness"

ADVISED_SETTINGS = (_THROUGHPUT, _HAPROXY, _HARD_STOP, _SERVER_TIMEOUT, "RAY_AUTH_MODE", _NICENESS)
"""`settings_advice` looks at these variables of a node."""


def ray_environment(paths: Paths) -> dict[str, str]:
    """Returns the environment under which Slotbook and its tests start Ray, and writes the files that it names.

    Never start Ray without the first three settings. By default it calls addresses outside this machine.
    """
    home = paths.run / "home"
    files.replace(home / "ray_bootstrap_config.yaml", b"{}\n")
    if not paths.ray_token.exists():
        files.replace(paths.ray_token, secrets.token_hex(32).encode())
    return {
        # Without that file in its HOME, Ray asks cloud metadata addresses where it is, even with statistics off.
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        # Despite the variable's name, this keeps a Linux node on loopback.
        LOOPBACK_ONLY: "0",
        # Some of Serve's listeners bind every interface all the same, so they need a token.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(paths.ray_token),
        "GRPC_VERBOSITY": "ERROR",
        # Under `uv run`, Ray would ship the working directory to its workers.
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        # Ray would kill the ledger or the gateway when an engine fills the node's memory, which is not their fault.
        "RAY_memory_monitor_refresh_ms": "0",
        # The head offers Ray no CPUs, and would otherwise start only one actor a second.
        "RAY_worker_maximum_startup_concurrency": "16",
        # By default workers, and so the gateway and the engines, yield to every other program on the machine.
        _NICENESS: "0",
        # The first runs a gateway on its replica's own event loop. That of `up` needs no proxy or port of Serve's.
        _THROUGHPUT: "1",
        _HAPROXY: "0",
        _DIRECT_INGRESS: "0",
    }


def haproxy_environment(paths: Paths, longest_run: timedelta) -> dict[str, str]:
    """Returns what the tests' clusters add to `ray_environment`, so as to have HAProxy as the manual's recipes do."""
    longest_s = int(longest_run.total_seconds())
    return {
        _HAPROXY: "1",
        _DIRECT_INGRESS: "1",
        HOOK: PROXY_HOOK,
        # By default Serve kills a proxy that takes 15 s to start, as one does on a busy machine, and the start fails.
        "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
        # One thread outruns the gateway. For metrics of its own, HAProxy would have Python parse a line per request.
        "RAY_SERVE_HAPROXY_NBTHREAD": "1",
        "RAY_SERVE_HAPROXY_METRICS_ENABLED": "0",
        # HAProxy must outwait the longest request, also when a change of replicas reloads it.
        _HARD_STOP: str(longest_s + 60),
        "RAY_SERVE_HAPROXY_TIMEOUT_CLIENT_S": str(longest_s + 3600),
        _SERVER_TIMEOUT: str(_server_timeout_s(longest_s)),
        # Two installations on one machine would share the defaults of these paths, and so mix their traffic. They lie
        # directly in the run folder because a socket's path must be short.
        "RAY_SERVE_HAPROXY_CONFIG_FILE_LOC": str(paths.run / "haproxy.cfg"),
        "RAY_SERVE_HAPROXY_SERVER_STATE_BASE": str(paths.run),
        "RAY_SERVE_HAPROXY_SERVER_STATE_FILE": str(paths.run / "state"),
        "RAY_SERVE_HAPROXY_SOCKET_PATH": str(paths.run / "admin"),
        "RAY_SERVE_HAPROXY_EXPORTER_SOCKET_PATH": str(paths.run / "export"),
        "RAY_SERVE_HAPROXY_METRICS_SOCKET_PATH": str(paths.run / "metrics"),
        # The default target is UDP, for which HAProxy opens a socket on every interface.
        "RAY_SERVE_HAPROXY_LOG_TARGET": str(paths.run / "syslog"),
    }


def port_environment(claims: PortClaims, endpoint: int) -> dict[str, str]:
    """Claims a port for each listener of Ray's whose default two installations on one machine would share."""
    firsts = {"AUTOSCALER_METRIC_PORT": 44_217, "DASHBOARD_METRIC_PORT": 44_227}
    return {name: str(claims.first_free(range(port, port + 100), endpoint=endpoint)) for name, port in firsts.items()}


def replicas_have_ports() -> bool:
    """Says whether requests reach Serve's replicas directly, as from HAProxy, and not through Serve's own proxy."""
    from ray.serve._private.constants import RAY_SERVE_ENABLE_DIRECT_INGRESS

    return bool(RAY_SERVE_ENABLE_DIRECT_INGRESS)


def controller_environment(*, on_every_node: bool) -> dict[str, str]:
    """Returns the settings for Serve's controller, which its proxies inherit however Ray was started on their nodes.

    The operator's own settings are kept. `on_every_node` says that Slotbook is installed on all of Ray's nodes.
    """
    # Ray has no setting for these lines. Its template ends `defaults` with the algorithm, so they can follow that.
    lines = [
        os.environ.get(_BALANCE, "leastconn"),
        f"    timeout http-request {HEADERS_WITHIN_S}s",
        # A browser that opened a connection ahead of time would take a 408 on it for the answer to its next request.
        "    option http-ignore-probes",
        "global",
        f"    fd-hard-limit {OPEN_FILES}",
    ]
    # With 0, HAProxy takes as many connections as it has descriptors for. With Ray's 4096 it needs over 8,000 to start.
    settings = {_BALANCE: "\n".join(lines), _MAXCONN: os.environ.get(_MAXCONN, "0")}
    # The hook imports Slotbook. A node without Slotbook's labels may lack that, and so may another application's
    # replica, which calls the hook when it has a port of its own.
    if on_every_node and not (replicas_have_ports() or HOOK in os.environ):
        settings[HOOK] = PROXY_HOOK
    if os.environ.get(_HAPROXY) == "1" and _CONTROLLER_HOOK not in os.environ:
        settings[_CONTROLLER_HOOK] = f"{__name__}:{amend_haproxy.__name__}"
    return settings


def amend_haproxy() -> None:
    """Serve's controller calls this as it starts. Its HAProxies then use `haproxy_template`, which no setting can do.

    Ray sends the class below by value, so nodes and applications that lack Slotbook never import it.
    """
    import ray
    from ray.serve._private import controller, haproxy

    template, manager = haproxy_template(), haproxy.HAProxyManager.__ray_actor_class__  # type: ignore[attr-defined]

    class HAProxyManager(manager):  # type: ignore[misc, valid-type]
        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            haproxy.HAPROXY_CONFIG_TEMPLATE = template  # type: ignore[attr-defined]
            super().__init__(*arguments, **keywords)

    controller.HAProxyManager = ray.remote(num_cpus=0)(HAProxyManager)  # type: ignore[attr-defined, assignment]


def haproxy_template() -> str:
    """Returns Serve's template with the rules that give `NO_GATEWAY`. Other applications' backends get none."""
    from ray.serve._private.haproxy_templates import HAPROXY_CONFIG_TEMPLATE

    answer = f"content-type application/json string '{NO_GATEWAY}' hdr retry-after {RETRY_AFTER_S}"
    is_serves = f"{{ status {' '.join(map(str, SERVES_STATUSES))} }} {{ res.hdr(content-type) -m beg text/plain }}"
    rules = {
        "backend default_backend": [f"http-request return status 503 {answer} if {{ path_beg {' '.join(API_PATHS)} }}"],
        "backend {{ backend.name or 'unknown' }}": [
            f"{{% if backend.app_name == '{APPLICATION}' %}}",
            f"http-response return status 503 {answer} if {is_serves}",
            # HAProxy's own errors skip the rules for responses, and cannot be given another status where they are set.
            "http-response set-var(txn.is_answered) bool(true)",
            *(f"http-error status {status} {answer}" for status in (502, 503, 504)),
            "http-after-response set-status 503 if { status 502 504 } !{ var(txn.is_answered) -m found }",
            "{% endif %}",
        ],
    }
    template = HAPROXY_CONFIG_TEMPLATE
    for section, lines in rules.items():
        template = template.replace(f"\n{section}\n", "\n    ".join([f"\n{section}", *lines]) + "\n", 1)
    return template


def settings_advice(settings: Mapping[str, str], longest_run: timedelta) -> dict[str, bool]:
    """Maps each piece of advice on how to start Ray to whether a node with these `settings` needs it."""
    longest_s, has_haproxy = int(longest_run.total_seconds()), settings.get(_HAPROXY) == "1"
    server_timeout_s = float(settings.get(_SERVER_TIMEOUT) or 0) if has_haproxy else math.inf
    slow = "The fast path is off, so tokens cost more CPU."
    cuts = "HAProxy will cut long streams when a node joins or leaves."
    waits = "HAProxy must outwait a long request, and not wait for ever for a node that is cut off."
    advice = [
        (slow, f"{_THROUGHPUT}=1", settings.get(_THROUGHPUT) != "1"),
        (slow, f"{_HAPROXY}=1", not has_haproxy),
        (cuts, f"{_HARD_STOP}={longest_s + 60}", has_haproxy and float(settings.get(_HARD_STOP, 120)) < longest_s),
        (waits, f"{_SERVER_TIMEOUT}={_server_timeout_s(longest_s)}", server_timeout_s < longest_s),
        ("Engines yield the CPU to other programs.", f"{_NICENESS}=0", settings.get(_NICENESS) != "0"),
        ("Whoever reaches Ray's ports can run code.", "RAY_AUTH_MODE=token", settings.get("RAY_AUTH_MODE") != "token"),
    ]
    return {f"{problem} Start Ray with {setting}": is_needed for problem, setting, is_needed in advice}


def _server_timeout_s(longest_run_s: int) -> int:
    """Returns how long HAProxy waits for a silent gateway. A control call has 30 s, however short runs are."""
    return max(longest_run_s, 30) + 10


def init_head(temp_dir: Path, dashboard: str, **options: Any) -> Callable[[], int]:
    """Calls `ray.init` with Ray's files in `temp_dir`, and tells Ray's clients that `dashboard` is its host and port.

    It leaves out the dashboard, the monitor that feeds its overview, and the monitor that sends workers' output to
    jobs. The function that it returns starts all three, and gives the port on loopback that the dashboard has taken.
    """
    import ray
    from ray._private import node, parameter, ray_constants, worker
    from ray.experimental import internal_kv

    def announce_dashboard(head: Any, **_: object) -> None:
        head._webui_url = dashboard
        for key in (ray_constants.DASHBOARD_ADDRESS, "webui:url"):
            internal_kv._internal_kv_put(key, dashboard, namespace=ray_constants.KV_NAMESPACE_DASHBOARD)

    def start_dashboard() -> int:
        head: Any = worker._global_node
        head.start_log_monitor()
        head.start_monitor()
        # Ray takes this key for the sign that the dashboard listens.
        internal_kv._internal_kv_del(ray_constants.DASHBOARD_ADDRESS, namespace=ray_constants.KV_NAMESPACE_DASHBOARD)
        start_api_server(head, include_dashboard=True, raise_on_failure=True)
        port = int(head.webui_url.rpartition(":")[2])
        announce_dashboard(head)
        return port

    # `ray.init` has no arguments for these. The agent's port would always be 52365.
    given = {"dashboard_agent_listen_port": 0, "no_monitor": True, "include_log_monitor": False}
    parameter.RayParams = partial(parameter.RayParams, **given)  # type: ignore[misc, assignment, arg-type]
    start_api_server = node.Node.start_api_server
    node.Node.start_api_server = announce_dashboard  # type: ignore[method-assign, assignment]
    ray.init(_temp_dir=str(temp_dir), dashboard_host="127.0.0.1", dashboard_port=0, **options)
    return start_dashboard


def raylet_pid() -> int:
    """Returns the process id of the raylet that started this worker."""
    return int(os.environ["RAY_RAYLET_PID"])


def free_resources() -> Mapping[str, Mapping[str, float]]:
    """Returns the resources that nothing has reserved, by node id."""
    from ray._private.state import available_resources_per_node

    return dict(available_resources_per_node())  # type: ignore[no-untyped-call]


def serve_address() -> tuple[str, int] | None:
    """Returns the host and port of Serve's proxies, or None if Serve does not run."""
    client = _serve_client()
    return (client.http_config.host, client.http_config.port) if client else None


def serve_applications() -> Any:
    """Returns Serve's details of each application by name, as plain dicts that leave out whatever is not set."""
    client = _serve_client()
    return client.get_serve_details()["applications"] if client else {}


async def scale_deployment(application: str, deployment: str, count: int) -> None:
    """Sets the number of a deployment's replicas. It does nothing if the application is gone or is being deleted."""
    from ray.serve._private.common import DeploymentID
    from ray.serve._private.exceptions import DeploymentIsBeingDeletedError

    with suppress(ValueError, DeploymentIsBeingDeletedError):
        controller = _serve_client()._controller
        await controller.update_deployment_replicas.remote(DeploymentID(deployment, application), count)


def resource_of_every_node(name: str) -> str:
    """Returns the name of a resource of which every node has one, without having been started with it."""
    from ray._raylet import IMPLICIT_RESOURCE_PREFIX  # type: ignore[attr-defined]

    return f"{IMPLICIT_RESOURCE_PREFIX}{name}"


def kill_replica(actor_name: str) -> None:
    """Kills the actor of one of Serve's replicas, if it still exists."""
    import ray
    from ray.serve._private.constants import SERVE_NAMESPACE

    with suppress(ValueError):
        ray.kill(ray.get_actor(actor_name, SERVE_NAMESPACE))


def is_replica_stopping() -> bool:
    """Says whether Serve has begun to stop this replica. Serve itself says so only once all connections have ended."""
    from ray._private.worker import global_worker

    return any(actor._replica_impl._shutting_down for actor in global_worker.actors.values())


def replica_listener() -> socket.socket | None:
    """Returns a copy of the socket on which HAProxy reaches this replica, once Serve listens there."""
    from ray._private.worker import global_worker

    (actor,) = global_worker.actors.values()
    server = actor._replica_impl._direct_ingress_http_server
    return socket.socket(fileno=os.dup(server.servers[0].sockets[0].fileno())) if server and server.started else None


def _serve_client() -> Any:
    from ray.serve.context import _get_global_client

    return _get_global_client(raise_if_no_controller_running=False)


class BuildsAppInReplica:
    """The base of an ingress class whose ASGI application has live state, and so cannot be pickled and sent to it."""

    async def build_app(self) -> Any:
        """Returns the application. Serve calls this inside the replica, after the constructor."""
        raise NotImplementedError

    async def __serve_build_asgi_app__(self) -> Any:
        return await self.build_app()
