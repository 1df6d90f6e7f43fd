"""Describes the engines that a runtime owner is asked to run, and the status that it reports of them and its device."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Literal, NamedTuple

from cluster.config.engine_args import flag_value
from cluster.config.engines import EngineName
from cluster.config.models import ModelConfig
from cluster.protocol.allocation import Allocation
from cluster.protocol.booking import EngineSize
from cluster.protocol.devices import Device, DeviceTelemetry
from cluster.protocol.engine_choice import has_own_template
from cluster.protocol.models import ModelMetadata, cache_key
from cluster.protocol.pickled import PickledOnce
from cluster.protocol.workspaces import WorkspaceStatus

EngineState = Literal["loading", "ready", "restarting", "draining", "sleeping", "stopping", "failed"]
LoraState = Literal["loading", "needs_restart", "ready", "failed"]
DeviceState = Literal["ready", "restart_required", "lost", "unreachable"]


@dataclass(frozen=True)
class Footprint:
    """The memory that an engine is estimated to take on each of its devices."""

    weights_bytes: int
    overhead_bytes: int
    kv_bytes: int
    kv_tokens: int
    """The KV cache holds this many tokens of requests that fill the context, which is how vLLM counts.

    An engine without one is said to hold every slot's whole context.
    """
    short_request_share: float = 1
    """It holds only this part as many tokens of shorter requests, if each has a window or a state of its own."""

    @property
    def total_bytes(self) -> int:
        return self.weights_bytes + self.kv_bytes + self.overhead_bytes

    @property
    def offloaded_bytes(self) -> int:
        """Returns the host memory that the engine is expected to take when it sleeps."""
        return self.total_bytes - self.kv_bytes


@dataclass(frozen=True)
class EngineSpec:
    """Everything that is needed to start one engine.

    What the model's configuration may leave open, such as the context, is settled here and must be read from here.
    """

    model: ModelConfig
    engine: EngineName
    context: int
    """One request may hold this many tokens."""
    slots: int
    devices: tuple[Device, ...]
    """The owner of the first device runs the process."""
    footprint: Footprint
    metadata: ModelMetadata | None = None
    tool_parser: str | None = None
    reasoning_parser: str | None = None
    sold: EngineSize | None = None
    """The live bookings on its devices need this much, so a retry with less memory must leave it."""
    sleeps: bool = False
    """The engine is started in a way that lets it sleep."""
    lora_error: str | None = None
    """The engine would not start with LoRA, for this reason, and so is started without."""

    @cached_property
    def id(self) -> str:
        """Returns the replica's id, which stays the same when the engine restarts."""
        return f"{self.model.name}@{self.devices[0].id}"

    @cached_property
    def cache_key(self) -> str:
        return cache_key(self.model)

    @cached_property
    def takes_tools(self) -> bool:
        """Says whether the engine can offer tools to the model and read its calls, as far as that can be told."""
        if self.engine == "vllm":
            return bool(self.tool_parser) or flag_value(self.model.engine_args, "--config") is not None
        if self.engine == "llamacpp" and self.metadata and has_own_template(self.model):
            return self.metadata.template_has_tools
        return True

    @cached_property
    def may_show_date(self) -> bool:
        """Says whether the engine's chat template may tell the model today's date."""
        if self.model.is_pooling or self.engine == "simulated":
            return False
        return not has_own_template(self.model) or bool(self.metadata and self.metadata.template_has_date)

    @cached_property
    def device_ids(self) -> tuple[str, ...]:
        return tuple(device.id for device in self.devices)

    @property
    def takes_loras(self) -> bool:
        return self.model.takes_loras and not self.lora_error

    @property
    def is_stand_in(self) -> bool:
        """Says whether the simulator stands in for a real model, whose answers it does not give."""
        return self.engine == "simulated" and self.model.engine != "simulated"

    @property
    def place(self) -> tuple[str, str]:
        """Returns the model's name and the first device's id."""
        return self.model.name, self.devices[0].id

    def on(self, devices: tuple[Device, ...], device_ids: tuple[str, ...]) -> "EngineSpec":
        """Returns the same engine on other devices, in a tenth of the time that `replace` takes."""
        moved = object.__new__(EngineSpec)
        vars(moved).update(vars(self), devices=devices, device_ids=device_ids, id=f"{self.model.name}@{devices[0].id}")
        return moved

    def size(self, reported_kv_tokens: int | None = None) -> EngineSize:
        """Returns what the engine holds. The size of the KV cache that it has reported outranks the estimate."""
        tokens = reported_kv_tokens or self.footprint.kv_tokens
        usable = max(int(tokens * self.footprint.short_request_share), min(tokens, self.context))
        return EngineSize(self.context, self.slots, usable)


@dataclass(frozen=True)
class LoraStatus:
    """The state of one LoRA adapter on one engine."""

    model: ModelConfig
    state: LoraState = "loading"
    served_as: str | None = None
    """The engine knows the loaded adapter by this name or number."""
    digest: str | None = None
    error: str | None = None


@dataclass(frozen=True)
class EngineStatus(PickledOnce):
    """The state of one engine, as its runtime owner reports it."""

    spec: EngineSpec
    state: EngineState
    since: datetime
    """The engine entered its current state at this time."""
    created_at: datetime
    memory_bytes: int
    """The engine takes this much on each of its devices. It is an estimate until the engine has loaded."""
    generation: int = 0
    """Counts the starts and wakes of the process, so that a report about an earlier one can be ignored."""
    pid: int | None = None
    socket: str | None = None
    weights_digest: str | None = None
    files_intact: bool | None = None
    """The weights were unchanged when they were last checked. It is None if that cannot be known."""
    build: str | None = None
    """The engine's version."""
    start_s: float | None = None
    """The seconds that passed between starting the process and its first answer."""
    drain_by: datetime | None = None
    """A draining engine is stopped at this time at the latest."""
    error: str | None = None
    last_lines: tuple[str, ...] = ()
    """The end of the output of an engine that failed."""
    tokenizer: str | None = None
    """The path of the model's tokenizer.json on the engine's node."""
    prefill_per_step: int | None = None
    """The engine was started with this cap on the tokens of one step, and with no flag that may change it."""
    has_priorities: bool = False
    awake_bytes: int = 0
    """A sleeping engine will take this much of its device when it wakes."""
    host_bytes: int = 0
    """The host memory of an engine that has slept. vLLM keeps its copy of the weights there even after it wakes."""
    wake_s: float | None = None
    """The seconds that this generation took to wake. It is None for one that was started anew."""
    loras: Mapping[str, LoraStatus] = field(default_factory=dict)
    """The adapters that the engine is to have, under the keys of `ModelConfig.loras`."""
    kv_tokens: int | None = None
    """The engine reported that its KV cache holds this many tokens."""

    @property
    def size(self) -> EngineSize:
        return self.spec.size(self.kv_tokens)

    def holds(self, sold: EngineSize | None) -> bool:
        """Says whether the engine has what was sold, or was started for that, so that another would be no larger."""
        return not sold or self.size.covers(sold) or bool(self.spec.sold and self.spec.sold.covers(sold))

    @property
    def leaving(self) -> bool:
        return self.state in ("draining", "stopping")

    @property
    def needs_restart(self) -> bool:
        """Says whether an adapter has been fetched that only a new engine can load."""
        return bool(self.loras) and any(lora.state == "needs_restart" for lora in self.loras.values())

    @property
    def failure(self) -> str:
        """Describes the error for the operator, with the engine's last lines of output."""
        lines = "".join(f"\n    {line}" for line in self.last_lines)
        return f"{self.error}{' Its last lines were:' if lines else ''}{lines}"


class HostMemory(NamedTuple):
    """The memory of a node, or of the container that stands for it."""

    total_bytes: int
    available_bytes: int


@dataclass(frozen=True)
class DeviceStatus:
    """The state of one device and its engines, as its runtime owner reports it."""

    device: Device
    state: DeviceState = "ready"
    cause: str | None = None
    """Says why the device is not ready."""
    reading: DeviceTelemetry = field(default_factory=DeviceTelemetry)
    foreign_bytes: int = 0
    """The memory that something other than Slotbook's engines uses. No engine can be placed in it."""
    engines: tuple[EngineStatus, ...] = ()
    """The engines that this device's owner runs. An engine on several devices appears only on its first."""
    warnings: tuple[str, ...] = ()
    booked: bool = False
    """The owner knows of a booking, and so keeps the node awake."""
    owner: str = ""
    """The name of the owner's actor."""
    asleep: tuple[EngineStatus, ...] = ()
    """The sleeping engines are not among `engines`, since they are no replicas and give way to any that is."""
    host_memory: HostMemory | None = None
    """It is reported only while the device has an engine that can sleep."""
    allocation: Allocation | None = None
    """A bare booking has the device, or has not yet been seen to leave it. No engine may start there."""
    workspace: WorkspaceStatus | None = None
    """A workspace appears only on the first of its devices on each node."""


def changed_settings(model: ModelConfig, running: EngineSpec) -> tuple[str, ...]:
    """Returns the keys of `model` that the running engine does not honour. With none, the engine can be reused.

    A smaller context is no change, since the engine has enough. Memory is not checked either: an engine that runs has
    proved that it fits.
    """
    changed = _changed_settings(model, running.model, running.context)
    if model.model_fields_set == running.model.model_fields_set:
        return changed
    # A key that is left out equals its default, but does not mean the same.
    now, before = model.model_fields_set, running.model.model_fields_set
    erased = [key for key in ("context", "slots") if key in before - now]
    written = ["slots"] * ("slots" in now - before and model.slots != running.slots)
    return tuple(dict.fromkeys([*changed, *erased, *written]))


@lru_cache(maxsize=4096)
def _changed_settings(model: ModelConfig, running: ModelConfig, context: int) -> tuple[str, ...]:
    changed = tuple(key for key, value in model.engine_settings.items() if value != getattr(running, key))
    return (*changed, "context") if model.context > max(context, running.context) else changed
