"""The systemd and KubeRay recipes in configs/ give Ray the settings that Slotbook needs."""

import os
import re
import subprocess
import tomllib
from configparser import ConfigParser
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from cluster.cli.join import STOP_WITHIN_S
from cluster.config.file import load_config
from cluster.deploy import requirements
from cluster.deploy.ray_internals import HOOK, PROXY_HOOK
from cluster.deploy.ray_nodes import cluster_warnings
from cluster.host.session import CLOSE_WITHIN_S
from tests.support.locations import CONFIGS

PROJECT = tomllib.loads((CONFIGS.parent / "pyproject.toml").read_text())["project"]
DOCKERFILE = (CONFIGS / "kuberay/Dockerfile").read_text()
MANIFEST = {
    (document["kind"], document["metadata"]["name"]): document
    for document in YAML(typ="safe").load_all(CONFIGS / "kuberay/slotbook-cluster.yaml")
}
CLUSTER = MANIFEST["RayCluster", "slotbook"]["spec"]
PODS = [group["template"]["spec"] for group in (CLUSTER["headGroupSpec"], *CLUSTER["workerGroupSpecs"])]

# As Ray's own command, it exits with 0 unless the job has failed.
FAKE_RAY = """#!/bin/sh
read -r outcome rest < outcomes
case $2 in
submit) echo "$*" >> submitted; [ "$outcome" != failed ] ;;
status)
    echo "${rest:-succeeded}" > outcomes
    case $outcome in
    away) exit 1 ;;
    running) echo "Status for job '$3': RUNNING" ;;
    stopped) echo "Job '$3' was stopped" ;;
    *) echo "Job '$3' $outcome" ;;
    esac ;;
esac
"""


def service(name):
    unit = ConfigParser(interpolation=None, strict=False)
    unit.read_string((CONFIGS / f"machines/slotbook-{name}.service").read_text())
    return unit["Service"]


def machine_settings():
    return dict(re.findall(r"^(\w+)=(.*)$", (CONFIGS / "machines/ray.env").read_text(), re.MULTILINE))


def pod_settings(pod):
    settings = dict(re.findall(r"^ENV (\w+)=(.*)$", DOCKERFILE, re.MULTILINE))
    for source in pod["containers"][0]["envFrom"]:
        if "configMapRef" in source:
            settings |= MANIFEST["ConfigMap", source["configMapRef"]["name"]]["data"]
    return settings | {"RAY_AUTH_MODE": CLUSTER["authOptions"]["mode"]}


@pytest.fixture(params=["machines", "kuberay"])
def recipe(request, tmp_path):
    """Its configuration, and the settings of each kind of node."""
    if request.param == "machines":
        return load_config(CONFIGS / "machines/slotbook.yaml"), [machine_settings()]
    (tmp_path / "slotbook.yaml").write_text(MANIFEST["ConfigMap", "slotbook"]["data"]["slotbook.yaml"])
    return load_config(tmp_path / "slotbook.yaml"), [pod_settings(pod) for pod in PODS]


def test_deploy_finds_nothing_missing_and_warns_of_nothing(recipe):
    config, nodes = recipe
    surveys = [
        requirements.NodeReport(f"node-{n}", "1", settings, sees_state_dir=False) for n, settings in enumerate(nodes)
    ]
    assert requirements.missing(surveys, "1", config) == []
    assert list(cluster_warnings(surveys, config)) == []


def test_every_node_reports_no_usage_and_numbers_gpus_as_nvml_does(recipe):
    for settings in recipe[1]:
        assert (settings["RAY_USAGE_STATS_ENABLED"], settings["CUDA_DEVICE_ORDER"]) == ("0", "PCI_BUS_ID")


def test_every_node_gives_the_ports_behind_haproxy_a_deadline_for_headers(recipe):
    assert {settings[HOOK] for settings in recipe[1]} == {PROXY_HOOK}


@pytest.mark.parametrize("name", ["head", "worker"])
def test_a_unit_writes_the_file_that_keeps_ray_from_metadata_addresses(name, tmp_path):
    unit = service(name)
    assert machine_settings()["HOME"] == f"/var/lib/{unit['StateDirectory']}"
    subprocess.run(unit["ExecStartPre"].replace("$$", "$"), shell=True, env={"HOME": str(tmp_path)}, check=True)
    assert (tmp_path / "ray_bootstrap_config.yaml").read_text() == "{}\n"


@pytest.mark.parametrize("pod", PODS, ids=["head", "worker"])
def test_a_pod_has_that_file_from_the_image(pod):
    file = Path(pod_settings(pod)["HOME"], "ray_bootstrap_config.yaml")
    assert f"echo {{}} > {file}\n" in DOCKERFILE
    assert not any(file.is_relative_to(mount["mountPath"]) for mount in pod["containers"][0]["volumeMounts"])


def test_the_manifest_names_the_releases_that_the_image_holds():
    assert f'"ray[serve]=={CLUSTER["rayVersion"]}"' in (CONFIGS.parent / "pyproject.toml").read_text()
    images = {container["image"] for pod in PODS for container in pod["containers"]}
    assert images == {f"slotbook:{PROJECT['version']}"}


@pytest.mark.parametrize("outcomes", ["succeeded", "stopped", "away failed running succeeded"])
def test_a_driver_is_submitted_until_one_ends_on_purpose(outcomes, tmp_path):
    for name, script in {"ray": FAKE_RAY, "sleep": "#!/bin/sh\n"}.items():
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    (tmp_path / "outcomes").write_text(f"{outcomes}\n")
    environment = {"PATH": f"{tmp_path}:{os.defpath}"}
    subprocess.run([CONFIGS / "keep-driver.sh", "/c.yaml"], cwd=tmp_path, env=environment, check=True, timeout=30)
    commands = [line.partition(" -- ")[2] for line in (tmp_path / "submitted").read_text().splitlines()]
    assert commands == ["slotbook deploy --config /c.yaml"] * len(outcomes.split())


def test_a_hosts_unit_outlasts_a_drain_and_does_not_loop_on_a_revoked_token():
    unit = ConfigParser(interpolation=None)
    unit.read(CONFIGS / "slotbook-host.service")
    assert str(os.EX_CONFIG) in unit["Service"]["RestartPreventExitStatus"].split()
    assert int(unit["Service"]["TimeoutStopSec"]) > STOP_WITHIN_S + CLOSE_WITHIN_S
