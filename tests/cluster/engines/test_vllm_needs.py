"""`doctor` names what vLLM lacks, given stand-ins for the driver and for vLLM's environment."""

import json
import shutil

import pynvml
import pytest
from typer.testing import CliRunner

from cluster.cli.main import app
from cluster.engines import vllm_needs
from tests.cluster.devices.test_nvidia import nvml  # noqa: F401 (It is a fixture.)
from tests.support.local_http import free_port
from tests.support.tiny_models import write_tiny_model

TOOLS = ("gcc", "nvcc", "ninja", "Python.h")
FP8 = {"kv_cache_dtype": "fp8"}
NO_NVCC = {"lacks": ["nvcc"]}


@pytest.fixture
def doctor(nvml, paths, tmp_path, monkeypatch):  # noqa: F811
    def doctor(driver=13000, capability=(9, 0), lacks=(), torch="'13.0'", packages=("vllm-0.35.0",), **keys):
        memory = pynvml.c_nvmlMemory_t(total=80 << 30, free=80 << 30)
        nvml(
            DeviceGetMemoryInfo=lambda handle: memory,
            DeviceGetCudaComputeCapability=lambda handle: capability,
            SystemGetCudaDriverVersion=lambda: driver,
        )
        # Only `vllm` is on the PATH, and the rest lies in its environment, which is not activated.
        scripts, library = tmp_path / "env/bin", tmp_path / "env/lib/python3.11/site-packages"
        files = {scripts / name: f"#!/bin/sh\necho {scripts}" for name in {"vllm", "python", *TOOLS} - set(lacks)}
        files[library / "torch/version.py"] = f"cuda: Optional[str] = {torch}\n"
        for package in packages:
            name, version = package.split("-")
            files[library / f"{package}.dist-info/METADATA"] = f"Name: {name}\nVersion: {version}\n"
        for path, text in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
            path.chmod(0o755)
        (tmp_path / "vllm").symlink_to(scripts / "vllm")
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setenv("CUDA_HOME", str(scripts.parent))
        monkeypatch.delenv("CC", raising=False)
        monkeypatch.setattr("cluster.models.hub.token_owner", lambda: None)
        model = {"source": str(write_tiny_model(tmp_path / "tiny")), **keys}
        (config := tmp_path / "slotbook.yaml").write_text(json.dumps({"models": [model | {"name": n} for n in "ab"]}))
        flags = "--config", str(config), "--state-dir", str(paths.state), "--port", str(free_port())
        findings = json.loads((done := CliRunner().invoke(app, ["doctor", "--json", *flags])).stdout)["data"]
        assert (done.exit_code == 0) == all(finding["verdict"] != "failed" for finding in findings)
        assert [finding["verdict"] for finding in findings if finding["check"] == "model a"] == ["ok"]
        return [(finding["verdict"], finding["detail"]) for finding in findings if "engine of" in finding["check"]]

    return doctor


@pytest.mark.parametrize(
    "machine",
    [
        {},
        {"driver": 12080, "torch": "'12.9'"},
        {"driver": 12080, "engine_env": {"VLLM_ENABLE_CUDA_COMPATIBILITY": "1"}},
        {"capability": (8, 9), **FP8},
        {"capability": (8, 9), "packages": ["flashinfer_jit_cache-0.7.6"], **NO_NVCC, **FP8},
    ],
)
def test_nothing_is_lacking(doctor, machine):
    assert doctor(**machine) == []


@pytest.mark.parametrize(
    ("machine", "verdict", "cure"),
    [
        ({"driver": 12080}, "failed", "580 or later"),
        ({"torch": "None"}, "failed", "not built for CUDA"),
        ({"capability": (7, 0)}, "failed", "has 7.0. Use a GGUF source"),
        ({"capability": (7, 5), **FP8}, "failed", "Remove kv_cache_dtype"),
        ({"lacks": ["gcc"]}, "failed", "build-essential"),
        ({"lacks": ["Python.h"]}, "failed", "python3-dev"),
        ({"capability": (8, 9), "lacks": ["nvcc", "ninja"], **FP8}, "failed", "Without nvcc and ninja"),
        ({"capability": (8, 0), "engine_args": "--kv-cache-dtype fp8_e5m2", **NO_NVCC}, "failed", "download-kernels"),
        ({"capability": (10, 0), **NO_NVCC}, "failed", "download-kernels"),
        ({"capability": (9, 0), **NO_NVCC, **FP8}, "note", "its fastest kernels"),
        ({"packages": ["vllm-0.32.0"]}, "note", "this is 0.32.0"),
    ],
)
def test_a_need_is_told_once_with_its_cure(doctor, machine, verdict, cure):
    ((found, detail),) = doctor(**machine)
    assert (found, cure in detail) == (verdict, True), detail


def test_several_gpus_need_shared_memory(doctor, monkeypatch):
    monkeypatch.setattr(vllm_needs, "_LEAST_SHARED_BYTES", shutil.disk_usage("/dev/shm").total + 1)
    ((verdict, detail),) = doctor(gpus=2)
    assert (verdict, "--shm-size" in detail) == ("failed", True)
