"""Slotbook's use of NVML, against a stand-in for the driver. tests/gpu runs it against a real one."""

from types import SimpleNamespace

import pynvml
import pytest

from cluster.common.errors import SlotbookError
from cluster.devices.node import find_devices
from cluster.devices.nvidia import read_gpu
from cluster.protocol.devices import DeviceLost, DeviceTelemetry


def failing(code):
    def call(*arguments):
        raise pynvml.NVMLError(code)

    return call


@pytest.fixture
def nvml(monkeypatch):
    def answer(**functions):
        for name, function in functions.items():
            monkeypatch.setattr(pynvml, f"nvml{name}", function)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    answer(
        Init=lambda: None,
        DeviceGetCount=lambda: 2,
        DeviceGetHandleByIndex=lambda index: f"GPU-{'ab'[index] * 4}",
        DeviceGetHandleByUUID=lambda uuid: uuid,
        DeviceGetUUID=lambda handle: handle,
        DeviceGetName=lambda handle: "NVIDIA L4",
        DeviceGetMemoryInfo=lambda handle: SimpleNamespace(total=100, free=70),
        DeviceGetUtilizationRates=lambda handle: SimpleNamespace(gpu=0),
        DeviceGetTemperature=lambda handle, sensor: 41,
        DeviceGetPowerUsage=failing(pynvml.NVML_ERROR_NOT_SUPPORTED),
        DeviceGetComputeRunningProcesses=lambda handle: [SimpleNamespace(pid=7, usedGpuMemory=None)],
    )
    return answer


@pytest.mark.parametrize(
    ("visible", "bookable"),
    [
        (None, ["GPU-aaaa", "GPU-bbbb"]),
        ("1", ["GPU-bbbb"]),
        ("GPU-aa", ["GPU-aaaa"]),
        ("", ["cpu-n"]),
        ("-1", ["cpu-n"]),
    ],
)
def test_gpus_are_found_by_uuid_and_the_cpu_is_bookable_only_without_them(nvml, monkeypatch, visible, bookable):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [device.id for device in find_devices("n") if device.bookable] == bookable


def test_no_driver_means_no_gpu_but_a_broken_one_is_not_passed_over(nvml):
    nvml(Init=failing(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND))
    assert [device.kind for device in find_devices("n")] == ["cpu"]
    nvml(Init=failing(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH))
    with pytest.raises(SlotbookError, match="NVIDIA driver does not work"):
        find_devices("n")


def test_a_field_that_nvml_lacks_is_absent_not_zero(nvml):
    assert read_gpu("GPU-aaaa") == DeviceTelemetry(30, 0, 41, power_w=None, processes={7: None})


def test_a_gpu_that_fell_off_the_bus_is_lost(nvml):
    nvml(DeviceGetMemoryInfo=failing(pynvml.NVML_ERROR_GPU_IS_LOST))
    with pytest.raises(DeviceLost):
        read_gpu("GPU-aaaa")
