"""Checks, without starting Ray, that the installed Ray still has every private name that Slotbook relies on.

When one of these fails after an upgrade of Ray, cluster/deploy/ray_internals.py is the file to change.
"""

import ast
import inspect
import mmap
import pkgutil
import re
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
from starlette.middleware import Middleware

from cluster.deploy import ray_internals
from tests.support.locations import ROOT

with warnings.catch_warnings(action="ignore"):  # Serve's own use of pydantic is deprecated.
    import ray
    from ray import cloudpickle, serve
    from ray._private import node, parameter, ray_constants, state, worker
    from ray.serve import context, schema
    from ray.serve._private import client, common, constants, controller, haproxy_templates, http_util, replica

RAY = Path(ray.__file__).parent
OWN_FILE = Path(ray_internals.__file__)
OWN_SOURCE = OWN_FILE.read_text()
OWN_IMPORTS = sorted(
    (found.module, alias.name)
    for source in (OWN_SOURCE, ray_internals.LOOPBACK_WORKER)
    for found in ast.walk(ast.parse(source))
    if isinstance(found, ast.ImportFrom) and found.module.startswith("ray")
    for alias in found.names
)
SETTING = r"\b(?:RAY_[A-Za-z]\w*|[A-Z]+_METRIC_PORT)\b"
OWN_SETTINGS = sorted(set(re.findall(SETTING, OWN_SOURCE)))
PUBLIC_SETTINGS = {"RAY_ADDRESS", "RAY_API_SERVER_ADDRESS", "RAY_AUTH_MODE", "RAY_AUTH_TOKEN"}
PRIVATE_NAME = re.compile(
    "|".join(
        [
            r"\bray(\.\w+)*\._[a-z]\w*",
            r"from ray[\w.]* import [^\n]*\b_\w+",
            r"\bray\.serve\.context\b",
            r"\b(_get_global_client|_controller|_temp_dir|get_serve_details|http_config|RayParams|gcs_server)\b",
            r"__serve_\w+|__internal_head__|ray_bootstrap_config",
            r"timeout http-request|fd-hard-limit",
            SETTING,
        ]
    )
)
FILES_THAT_READ_SETTINGS = [
    "_common/usage/usage_constants.py",
    "_private/authentication/authentication_constants.py",
    "_private/ray_constants.py",
    "autoscaler/_private/constants.py",
    "dashboard/consts.py",
    "serve/_private/constants.py",
]


def parameters(function):
    return list(inspect.signature(function).parameters)


def holds(binary, text):
    with (RAY / binary).open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(text.encode()) >= 0


def private_names_in(source):
    return {match[0] for match in PRIVATE_NAME.finditer(source)} - PUBLIC_SETTINGS


def test_no_other_source_file_names_anything_private_of_rays():
    sources = [path for package in ("cluster", "serve_app", "loadtest") for path in (ROOT / package).rglob("*.py")]
    found = {path for path in sources if private_names_in(path.read_text())}
    assert found == {OWN_FILE}


@pytest.mark.parametrize(
    "line",
    [
        "from ray._private.state import actors",
        "from ray.serve._private import constants",
        "from ray.util import _helper",
        "ray._raylet.Config()",
        "os.environ['RAY_SERVE_SOMETHING_NEW']",
        "def __serve_another_hook__(self):",
    ],
)
def test_a_private_name_is_recognised(line):
    assert private_names_in(line)


@pytest.mark.parametrize(("module", "name"), OWN_IMPORTS)
def test_each_private_import_resolves(module, name):
    assert hasattr(__import__(module, fromlist=[name]), name)


@pytest.mark.parametrize("name", OWN_SETTINGS)
def test_ray_still_reads_each_setting(name):
    in_python = any(f'"{name}"' in (RAY / file).read_text() for file in FILES_THAT_READ_SETTINGS)
    # Ray's C++ core adds the prefix to each of its own names.
    assert in_python or holds("core/src/ray/raylet/raylet", name.removeprefix("RAY_") + "\0")


def test_the_settings_that_keep_ray_on_this_machine_still_do():
    assert re.search(
        rf'ENABLE_RAY_CLUSTERS_ENV_VAR = "{ray_internals.LOOPBACK_ONLY}"', inspect.getsource(ray_constants)
    )
    assert "ray_constants.ENABLE_RAY_CLUSTER" in (RAY / "_private/services.py").read_text()
    reporter = (RAY / "dashboard/modules/usage_stats/usage_stats_head.py").read_text()
    assert '"~/ray_bootstrap_config.yaml"' in reporter


def test_a_head_can_be_given_its_folder_and_its_agents_port():
    init = inspect.getsource(worker.init)
    assert '"_temp_dir"' in init
    # The patch works only if `init` looks the class up in its module, and does not pass the port itself.
    assert "ray._private.parameter.RayParams(" in init
    for name in ("dashboard_agent_listen_port", "no_monitor", "include_log_monitor"):
        assert name not in init
        assert name in parameters(parameter.RayParams)


def test_a_head_can_start_its_dashboard_and_monitors_later():
    assert parameters(node.Node.start_monitor) == parameters(node.Node.start_log_monitor) == ["self"]
    assert parameters(node.Node.start_api_server)[:3] == ["self", "include_dashboard", "raise_on_failure"]
    assert "self.start_api_server(" in inspect.getsource(node.Node.start_head_processes)
    assert all(name in inspect.getsource(node.Node.start_api_server) for name in ("self._webui_url", "webui:url"))


def test_a_worker_node_can_be_started_on_loopback():
    assert parameters(node.Node)[:2] == ["ray_params", "head"]
    given = {"num_cpus", "num_gpus", "object_store_memory", "gcs_address", "node_ip_address", "labels"}
    assert given <= set(parameters(parameter.RayParams))


def test_nodes_are_described_as_expected():
    assert parameters(state.available_resources_per_node) == []
    assert f'"{ray_internals.HEAD_RESOURCE}"' in (RAY / "_common/constants.py").read_text().replace(
        'NODE_ID_PREFIX + "', '"node:'
    )
    programs = {path.name for path in (RAY / "core/src/ray").glob("*/*")}
    assert set(ray_internals.VITAL_PROCESSES) <= programs


def test_serves_client_gives_its_address_and_its_details():
    assert "raise_if_no_controller_running" in parameters(context._get_global_client)
    assert isinstance(client.ServeControllerClient.http_config, property)
    assert parameters(client.ServeControllerClient.get_serve_details) == ["self"]
    for model, fields in [
        (schema.ServeInstanceDetails, {"applications"}),
        (schema.ApplicationDetails, {"route_prefix", "status", "deployments"}),
        (schema.DeploymentDetails, {"target_num_replicas", "replicas", "deployment_config", "message"}),
        (schema.ReplicaDetails, {"state", "actor_name", "pid", "start_time_s"}),
    ]:
        assert fields <= model.model_fields.keys()
    assert {"STARTING", "RECOVERING", "RUNNING", "STOPPING"} <= {one.value for one in common.ReplicaState}
    assert schema.ApplicationStatus.DEPLOY_FAILED.value == "DEPLOY_FAILED"


def test_serves_controller_scales_a_deployment():
    assert "self._controller" in inspect.getsource(client.ServeControllerClient.__init__)
    scale = controller.ServeController.update_deployment_replicas
    assert parameters(scale) == ["self", "deployment_id", "target_num_replicas"]
    assert parameters(common.DeploymentID) == ["name", "app_name"]


async def test_serve_has_a_replica_build_its_own_application():
    class Ingress(ray_internals.BuildsAppInReplica):
        async def build_app(self):
            return "the application"

    assert serve.ingress()(Ingress)
    assert await getattr(Ingress(), replica.SERVE_BUILD_ASGI_APP_METHOD)() == "the application"


def test_a_replica_answers_only_serves_own_paths_itself_and_wraps_our_middleware_around_its_own():
    answered = re.search(r"if route in (\[.*\]):", inspect.getsource(replica.Replica._direct_ingress_asgi))
    assert all(path.startswith(ray_internals.SERVES_OWN_PATHS) for path in ast.literal_eval(answered[1]))
    assert http_util._apply_middlewares(None, [Middleware(lambda app: "ours")]) == "ours"


def test_a_replica_notes_that_it_is_being_stopped():
    assert worker.global_worker.actors == {}
    assert "self._replica_impl: Replica =" in inspect.getsource(replica.ReplicaActor.__init__)
    assert "self._shutting_down = True" in inspect.getsource(replica.Replica._perform_graceful_shutdown)


def test_a_replica_keeps_the_server_on_its_own_port():
    assert "self._direct_ingress_http_server.should_exit = True" in inspect.getsource(replica.Replica)


def test_serve_leaves_the_choice_of_an_http_protocol_to_uvicorn():
    calls = (found for found in ast.walk(ast.parse(inspect.getsource(http_util))) if isinstance(found, ast.Call))
    (config,) = (call for call in calls if ast.unparse(call.func) == "uvicorn.Config")
    assert "http" not in {keyword.arg for keyword in config.keywords}


def test_haproxys_defaults_end_with_the_algorithm_so_that_lines_can_follow_it():
    sections = re.split(r"\n(?=[a-z])", haproxy_templates.HAPROXY_CONFIG_TEMPLATE)
    (defaults,) = (section for section in sections if section.startswith("defaults\n"))
    directives = re.findall(r"^ +[a-z{].*", defaults, re.MULTILINE)
    assert directives[-1] == "    balance {{ config.balance_algorithm }}"
    assert "maxconn {{ config.maxconn }}" in haproxy_templates.HAPROXY_CONFIG_TEMPLATE


def test_the_controller_starts_haproxies_of_a_class_that_needs_no_slotbook(monkeypatch):
    monkeypatch.setattr(controller, "HAProxyManager", serves := controller.HAProxyManager)
    monkeypatch.setenv("RAY_SERVE_ENABLE_HA_PROXY", "1")
    hook = ray_internals.controller_environment(on_every_node=False)["RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH"]
    pkgutil.resolve_name(hook)()
    assert controller.HAProxyManager is not serves
    source = inspect.getsource(controller.ServeController.__init__)
    assert source.index("CONTROLLER_CALLBACK_IMPORT_PATH)") < source.index("HAProxyManager if")

    program = "import pickle, sys; sys.modules['cluster'] = None; print(pickle.load(sys.stdin.buffer).__name__)"
    sent = cloudpickle.dumps(controller.HAProxyManager.__ray_metadata__.modified_class)
    assert subprocess.check_output([sys.executable, "-c", program], input=sent).strip() == b"HAProxyManager"

    monkeypatch.setenv("RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH", "the.operators:own")
    assert hook not in ray_internals.controller_environment(on_every_node=True).values()


def test_rays_defaults_are_those_that_slotbook_assumes():
    source = inspect.getsource(constants)
    assert re.search(r'"RAY_SERVE_HAPROXY_BALANCE_ALGORITHM", "leastconn"', source)
    assert re.search(r'"RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S", "?120\b', source)


def test_the_documented_hook_imports_neither_ray_nor_the_gateway():
    program = (
        f"import pkgutil, sys; assert callable(pkgutil.resolve_name({ray_internals.PROXY_HOOK!r})); print(*sys.modules)"
    )
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert not {"ray", "fastapi", "pydantic", "aiohttp", "serve_app.gateway"} & set(loaded)
