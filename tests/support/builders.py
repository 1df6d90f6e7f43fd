"""Builds the values that tests of pure decisions take, each with defaults for whatever a test does not care about."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

from cluster.common.units import GIB
from cluster.config.models import ModelConfig
from cluster.devices.fit import engine_spec
from cluster.protocol.actual_state import ActualState
from cluster.protocol.booking import Booking
from cluster.protocol.devices import Device
from cluster.protocol.engines import DeviceStatus, EngineStatus, HostMemory
from cluster.protocol.models import CacheStatus, cache_key
from cluster.protocol.reconcile import TargetState
from cluster.protocol.records import UsageRecord
from cluster.protocol.verification import Profile, PromptSample, StepSample

NOW = datetime(2030, 1, 1, 12, tzinfo=UTC)


def after(**delta):
    """Returns the time so long after NOW."""
    return NOW + timedelta(**delta)


class FakeClock:
    """A clock that starts at NOW and moves only when the test advances it."""

    def __init__(self):
        self.now = NOW

    def __call__(self):
        return self.now

    def advance(self, **delta):
        self.now += timedelta(**delta)


def gpu(name, node="node", kind="simulated", type="Simulated GPU", gib=24):
    return Device(name, node, kind, type, gib * GIB)


def model(name="m", gib=2, args=(), **keys):
    return ModelConfig(name=name, engine="simulated", engine_args=["--memory-gib", str(gib), *args], **keys)


def spec(config, *devices):
    return replace(engine_spec(config, None, devices, 0), engine="simulated")


def engine(config, *devices, state="ready", **changes):
    made = spec(config, *devices)
    return replace(EngineStatus(made, state, NOW, NOW, made.footprint.total_bytes, generation=1), **changes)


def asleep(awake, kept_gib=0.5, **changes):
    """Returns the status of this engine once it sleeps."""
    sizes = {"awake_bytes": awake.memory_bytes, "host_bytes": awake.spec.footprint.offloaded_bytes}
    return replace(awake, state="sleeping", memory_bytes=int(kept_gib * GIB), drain_by=None, **sizes, **changes)


def device_status(status, engines):
    """Adds those of the engines that are on its device to a status, as an owner would."""
    own = [one for one in engines if one.spec.devices[0] == status.device]
    host = HostMemory(128 * GIB, 128 * GIB) if any(one.spec.sleeps for one in own) else None
    return replace(
        status,
        engines=tuple(one for one in own if one.state != "sleeping"),
        asleep=tuple(one for one in own if one.state == "sleeping"),
        host_memory=status.host_memory or host,
    )


def booking(config, *devices, tenant="acme", state="active", at=0, minutes=30, **changes):
    """Returns a booking that starts `at` minutes after NOW."""
    ids, start = tuple(device.id for device in devices), after(minutes=at)
    made = Booking(
        **{"id": f"bk-{ids[0]}", "tenant": tenant, "model": config.name, "devices": ids, "hour_nanos": 2 * 10**9},
        **{"made_at": NOW, "made_by": "k", "booked_start": start, "start": start, "end": after(minutes=at + minutes)},
        duration=timedelta(minutes=minutes),
        state=state,
    )
    return replace(made, **changes)


def target_state(*models, bookings=(), **keys):
    return TargetState({config.name: config for config in models}, tuple(bookings), **keys)


def actual_state(devices, engines=(), fetched=(), metadata=None):
    """`devices` may hold whole statuses. The models in `fetched` are in every node's cache."""
    statuses = [device if isinstance(device, DeviceStatus) else DeviceStatus(device) for device in devices]
    cache = {cache_key(config): CacheStatus(config, True, metadata, fetched=True) for config in fetched}
    return ActualState(
        tuple(device_status(status, engines) for status in statuses),
        {status.device.node: cache for status in statuses},
    )


def run(tenant="acme", nanos=100, **changes):
    """Returns the usage record of a completed spot request."""
    fields = {"id": "r", "at": NOW, "key": "k", "model": "m", "replica": "m@a", "tier": "spot", "outcome": "completed"}
    return UsageRecord(**fields | {"tenant": tenant, "input_tokens": 3, "output_tokens": 5, "nanos": nanos} | changes)


def profile(decode=None, prefill_tokens_per_s=1000, context_token_s=0, **fields):
    """Returns a complete profile, from which the step model gets back these costs."""
    decode = decode or {1: 100, 2: 80, 4: 50}
    step_s, chunk = 1 / decode[min(decode)], fields.get("prefill_per_step") or 4096
    prompts = tuple(PromptSample(n, n / prefill_tokens_per_s + -(-n // chunk) * step_s) for n in (256, 1024, 4096))
    long_steps = (StepSample(1, 4096, step_s + 4096 * context_token_s),)
    return Profile(decode, prefill_tokens_per_s, **{"long_steps": long_steps, "prompts": prompts} | fields)
