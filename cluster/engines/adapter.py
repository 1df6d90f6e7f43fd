"""The interface behind which engines differ, and a few helpers for writing an adapter."""

import os
import shutil
import sysconfig
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

from cluster.common.paths import Paths
from cluster.config.engines import ENGINES, EngineName
from cluster.config.models import ModelConfig
from cluster.devices.steps import prefill_cap
from cluster.protocol.devices import Device
from cluster.protocol.engines import EngineSpec
from cluster.protocol.models import Weights


@dataclass(frozen=True)
class EngineProgram:
    """An engine's installed executable."""

    path: Path
    build: str
    """This text changes whenever the engine's answers or speed might, so that it is measured and checked anew."""


@dataclass(frozen=True)
class EngineLaunch:
    """All that an adapter needs to build the command for one start of an engine."""

    spec: EngineSpec
    program: EngineProgram
    weights: Weights | None
    socket: Path
    paths: Paths
    loras: Sequence[Weights] = ()
    """An engine that cannot load adapters while it runs is started with these, and knows each by its position."""

    @property
    def fetched(self) -> Weights:
        """Returns the weights, for an engine that cannot run without any."""
        assert self.weights is not None
        return self.weights


class Scheduling(NamedTuple):
    """The flags that shape an engine's steps, and what is then known of those."""

    flags: Sequence[str] = ()
    prefill_per_step: int | None = None
    has_priorities: bool = False


class Need(NamedTuple):
    """Something that an engine lacks on this machine, in a message that names the cure."""

    message: str
    is_fatal: bool = False
    """The engine would not start. Otherwise it is only slower, or untested."""


class EngineAdapter(ABC):
    """Finds, installs and starts one kind of engine.

    The engine must listen on the unix socket that it is given, answer GET /health with 200 once it serves, and speak
    the dialect that its row in `cluster.config.engines` names.
    """

    program = "python"
    """The name of the executable, which `model plan` shows."""
    installs_itself = True
    """If this is False, `install` only raises an error that tells the operator how to install the engine."""

    @abstractmethod
    def find(self, paths: Paths, device: Device) -> EngineProgram | None:
        """Returns the engine's program for this device, or None if it is not installed. It never uses the network."""

    def install(self, paths: Paths, device: Device) -> EngineProgram:
        """Installs the program. An engine that is part of Slotbook, and so is always found, need not override this."""
        raise NotImplementedError

    @abstractmethod
    def command(self, launch: EngineLaunch) -> list[str]:
        """Returns the command that starts the engine. The operator's `engine_args` come last, so that they win."""

    def environment(self, spec: EngineSpec) -> Mapping[str, str]:
        """Returns the variables that are added to the engine's environment."""
        return {}

    def scheduling(self, launch: EngineLaunch) -> Scheduling:
        """Returns the part of the command that caps prefill and turns on priorities, if the engine can do either."""
        return Scheduling()

    def unmet_needs(self, program: EngineProgram, model: ModelConfig, device: Device) -> Iterable[Need]:
        """Returns what `doctor` should tell the operator to install or change."""
        return ()

    def ensure_installed(self, paths: Paths, device: Device) -> EngineProgram:
        return self.find(paths, device) or self.install(paths, device)


@cache
def adapter_for(engine: EngineName) -> EngineAdapter:
    """Returns the adapter that `cluster.config.engines` registers for this engine."""
    adapter: EngineAdapter = resolve_name(ENGINES[engine].adapter)()
    return adapter


def on_path(name: str) -> Path | None:
    """Finds a program on PATH, or else beside this Python, whose environment need not be activated."""
    found = shutil.which(name) or shutil.which(name, path=sysconfig.get_path("scripts"))
    return Path(found).absolute() if found else None


def search_path(program: EngineProgram) -> str:
    """Returns an engine's PATH. Its environment need not be activated, but it runs tools from there, such as ninja."""
    return f"{os.environ.get('PATH', os.defpath)}{os.pathsep}{program.path.resolve().parent}"


def optional(flag: str, value: str | None) -> list[str]:
    """Returns a flag with its value, or nothing if the value is not set."""
    return [flag, value] if value else []


def capped_prefill(spec: EngineSpec, flag: str, *, on_cpu: bool, is_plain: bool) -> Scheduling:
    """Caps the tokens of a step with this flag. What came of the cap is known only if the engine `is_plain`."""
    cap = prefill_cap(spec.model, spec.slots, on_cpu=on_cpu, is_plain=is_plain)
    return Scheduling((flag, str(cap)), cap if is_plain else None) if cap else Scheduling()


def gpu_environment(devices: tuple[Device, ...]) -> dict[str, str]:
    """Returns the variables under which a process sees only these GPUs, numbered as NVML numbers them."""
    visible = ",".join(device.id for device in devices if device.kind == "gpu")
    return {"CUDA_VISIBLE_DEVICES": visible, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
