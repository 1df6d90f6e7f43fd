"""Decides how much of a host's report to believe.

A report that claims impossible devices is refused whole. The rest is built anew from the fields that a host may speak
of, so a field that is added to a status later stays out until it is named here.
"""

import math
import re
from collections import deque
from collections.abc import Mapping, Set
from dataclasses import replace
from datetime import datetime, timedelta
from typing import TypeVar

from cluster.booking.offers import PROVIDER
from cluster.common.errors import Invalid
from cluster.common.text import one_line
from cluster.common.units import GIB, MIB
from cluster.config.models import ModelConfig
from cluster.control.devices import DEVICES, FORMER_HOSTS
from cluster.control.hosts.engines import AskedEngine, engines_in
from cluster.ledger.state import LedgerState
from cluster.protocol.devices import Device, DeviceTelemetry
from cluster.protocol.engines import DeviceStatus, EngineSpec, EngineStatus, HostMemory, LoraStatus
from cluster.protocol.hosts import HostReport, HostTerms
from cluster.protocol.models import CacheStatus, FetchProgress

MOST_DEVICES = 65
"""A host has at most 64 GPUs and its CPU."""
_MOST_EVER = 2 * MOST_DEVICES
"""The ledger keeps every device that it has seen, so a host cannot bring new ones without end."""
_LEAST_BYTES = 256 * MIB
_MOST_BYTES = {"gpu": 1024 * GIB, "simulated": 1024 * GIB, "cpu": 32768 * GIB}
_MOST_CACHED = 4096
_MOST_CHANGES = 120
_UNKNOWN = ModelConfig(name="unknown", engine="simulated")
"""Stands for a model or adapter that the cluster no longer has, and that the host is yet to be told to drop."""

Number = TypeVar("Number", int, float)


def require_well_formed(report: HostReport) -> None:
    if len(report.cache) > _MOST_CACHED:
        raise _refusal(f"A host may list at most {_MOST_CACHED} models")
    if not all(engine.spec.devices for engine in engines_in(report)):
        raise _refusal("An engine must have a device")


def require_own_devices(name: str, report: HostReport, state: LedgerState, taken: Set[str]) -> None:
    """Refuses a report with devices that cannot be this host's. `taken` are those that others have now."""
    devices = [status.device for status in report.devices]
    ids = {device.id for device in devices}
    if len(devices) > MOST_DEVICES or len(ids) < len(devices):
        raise _refusal(f"A host may have at most {MOST_DEVICES} devices, each listed once")
    forms = {"cpu": f"cpu-{name}", "simulated": rf"simulated-{name}-\d{{1,2}}", "gpu": r"(GPU|MIG)-[\w-]{1,64}"}
    for device in devices:
        if device.node != name or not re.fullmatch(forms[device.kind], device.id, re.ASCII):
            raise _refusal(f"{device.id[:80]!r} cannot be a device of {name}")
        seen = state[DEVICES][device.id].value.node if device.id in state[DEVICES] else name
        if device.id in taken or (seen != name and seen not in state[FORMER_HOSTS]):
            raise _refusal(f"{device.id} belongs to another node or host. If it was a host's, remove that host first")
        if not _LEAST_BYTES <= device.memory_bytes <= _MOST_BYTES[device.kind]:
            raise _refusal(f"The memory that {device.id} claims is not that of any device")
        if not re.fullmatch(r"[ -~]{1,80}", device.type) or device.type == PROVIDER:
            raise _refusal(f"The type of {device.id} must name a device in up to 80 plain characters")
    if ids - state[DEVICES].keys():
        earlier = {device for device, seen in state[DEVICES].items() if seen.value.node == name}
        if len(ids | earlier) > _MOST_EVER:
            raise _refusal(f"{name} has had more than {_MOST_EVER} devices. Add it under another name")


class ChangeBudget:
    """Bounds the changes of one host that the log records, since the host could otherwise fill it."""

    def __init__(self) -> None:
        self._recorded: object = None
        self._times: deque[datetime] = deque(maxlen=_MOST_CHANGES)

    def spend(self, report: HostReport, now: datetime) -> None:
        recorded = [(status.device, status.state) for status in report.devices], report.offer
        if recorded != self._recorded:
            if len(self._times) == _MOST_CHANGES and now - self._times[0] < timedelta(hours=1):
                raise _refusal(f"A host may change its devices or its offer at most {_MOST_CHANGES} times in an hour")
            self._recorded = recorded
            self._times.append(now)


def _refusal(reason: str) -> Invalid:
    return Invalid("invalid_report", f"{reason}.")


def believed(
    report: HostReport,
    terms: HostTerms,
    asked: Mapping[str, AskedEngine],
    models: Mapping[str, ModelConfig],
    fetches: Mapping[str, datetime],
    now: datetime,
) -> HostReport:
    """Returns the report that the driver may act on. `models` and `fetches` are by cache keys."""
    cache = {
        key: _cached(one, models.get(key, _UNKNOWN), terms, fetches.get(key), now) for key, one in report.cache.items()
    }
    devices = [_device(status, asked, now) for status in report.devices]
    if terms.fault:
        devices = [replace(status, state="lost", cause=f"Its host failed a check. {terms.fault}") for status in devices]
    return replace(report, devices=tuple(devices), cache=cache)


def seen_devices(state: LedgerState, name: str) -> tuple[DeviceStatus, ...]:
    """Stands for the devices of a host that has not reported since the ledger started."""
    seen = (stamp.value for stamp in state[DEVICES].values() if stamp.value.node == name)
    return tuple(DeviceStatus(Device(one.device, name, "gpu", one.device_type, 0, one.bookable)) for one in seen)


def _device(status: DeviceStatus, asked: Mapping[str, AskedEngine], now: datetime) -> DeviceStatus:
    device, reading = status.device, status.reading
    shown = {engine.spec.id: engine for engine in (*status.engines, *status.asleep)}
    engines = [
        one.stand_in() if one.awaited_since or one.error else _engine(shown[name], one, now)
        for name, one in asked.items()
        if one.spec.devices[0].id == device.id and (one.awaited_since or name in shown)
    ]
    return DeviceStatus(
        device,
        "lost" if status.state == "unreachable" else status.state,
        text_of(status.cause),
        DeviceTelemetry(
            reading.used_bytes and _within(reading.used_bytes, device.memory_bytes),
            reading.utilization_percent and _within(reading.utilization_percent, 100),
            reading.temperature_c and _within(reading.temperature_c, 200),
            reading.power_w and _within(reading.power_w, 10_000.0),
        ),
        _within(status.foreign_bytes, device.memory_bytes),
        engines=tuple(engine for engine in engines if engine.state != "sleeping"),
        asleep=tuple(engine for engine in engines if engine.state == "sleeping"),
        warnings=_lines(status.warnings),
        booked=status.booked,
        host_memory=status.host_memory and HostMemory(*(_within(n, _MOST_BYTES["cpu"]) for n in status.host_memory)),
    )


def _engine(engine: EngineStatus, asked: AskedEngine, now: datetime) -> EngineStatus:
    spec = _spec(engine.spec, asked.spec)
    memory_bytes, longest_s = spec.devices[0].memory_bytes, spec.model.start_timeout.total_seconds()
    loras = list(engine.loras.items())[: 2 * len(asked.loras) + 1]
    return EngineStatus(
        spec,
        engine.state,
        max(_not_after(engine.since, now), asked.created_at),
        asked.created_at,
        _within(engine.memory_bytes, memory_bytes),
        _within(engine.generation, 2**62),
        weights_digest=text_of(engine.weights_digest, 128),
        files_intact=engine.files_intact,
        build=text_of(engine.build, 128),
        start_s=engine.start_s and _within(engine.start_s, longest_s),
        drain_by=engine.drain_by and _not_after(engine.drain_by, now + timedelta(days=1)),
        error=text_of(engine.error),
        last_lines=_lines(engine.last_lines),
        prefill_per_step=engine.prefill_per_step and _within(engine.prefill_per_step, 2**24, least=1),
        has_priorities=engine.has_priorities,
        awake_bytes=_within(engine.awake_bytes, memory_bytes),
        host_bytes=_within(engine.host_bytes, _MOST_BYTES["cpu"]),
        wake_s=engine.wake_s and _within(engine.wake_s, longest_s),
        loras={
            key: LoraStatus(
                asked.loras.get(key, _UNKNOWN), one.state, *map(text_of, (one.served_as, one.digest, one.error))
            )
            for key, one in loras
        },
        kv_tokens=_within(engine.kv_tokens, 2 * spec.footprint.kv_tokens, least=1) if engine.kv_tokens else None,
    )


def _spec(claimed: EngineSpec, sent: EngineSpec) -> EngineSpec:
    """Returns the spec that was sent, less what an owner may take off it when a start fails."""
    footprint = replace(
        sent.footprint,
        kv_bytes=_within(claimed.footprint.kv_bytes, sent.footprint.kv_bytes),
        kv_tokens=_within(claimed.footprint.kv_tokens, sent.footprint.kv_tokens, least=1),
    )
    smaller = replace(
        sent,
        context=_within(claimed.context, sent.context, least=16),
        slots=_within(claimed.slots, sent.slots, least=1),
        footprint=footprint,
        sleeps=claimed.sleeps and sent.sleeps,
        lora_error=text_of(claimed.lora_error),
    )
    return sent if smaller == sent else smaller


def _cached(
    cached: CacheStatus, model: ModelConfig, terms: HostTerms, asked_at: datetime | None, now: datetime
) -> CacheStatus:
    """An untrusted host's metadata is dropped, since engines everywhere would be sized and started by it."""
    progress = cached.progress
    if progress:
        total_bytes = _within(progress.total_bytes, _MOST_BYTES["cpu"])
        file, done_bytes = text_of(progress.file) or "", _within(progress.done_bytes, total_bytes)
        progress = FetchProgress(progress.step, file, done_bytes, total_bytes)
    return CacheStatus(
        model,
        cached.inspected,
        cached.metadata if terms.trusted else None,
        cached.fetching,
        cached.fetched,
        cached.held,
        progress,
        cached.error and f"On the host {terms.name}: {text_of(cached.error)}",
        cached.failed_at and _not_after(cached.failed_at, now),
        asked_at=asked_at,
    )


def text_of(claimed: str | None, longest: int = 1000) -> str | None:
    """Returns a host's words in a form that can neither drive a terminal nor pass for another line of a log."""
    return claimed and one_line(claimed[:longest])


def _lines(claimed: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(text_of(line) or "" for line in claimed[-20:])


def _within(claimed: Number, most: Number, least: int = 0) -> Number:
    return most if isinstance(claimed, float) and math.isnan(claimed) else min(max(claimed, type(most)(least)), most)


def _not_after(claimed: datetime, latest: datetime) -> datetime:
    return latest if claimed.tzinfo is None or claimed.year < 2000 else min(claimed, latest)
