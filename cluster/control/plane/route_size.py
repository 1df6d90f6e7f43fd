"""Works out the context and slots that a model's engines offer together, which its route announces."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property, lru_cache

from cluster.common.errors import SlotbookError
from cluster.config.models import ModelConfig
from cluster.devices.fit import engine_spec
from cluster.protocol.actual_state import ActualState
from cluster.protocol.booking import EngineSize
from cluster.protocol.devices import Device
from cluster.protocol.engine_choice import devices_for
from cluster.protocol.models import ModelMetadata
from cluster.protocol.reconcile import TargetState
from cluster.protocol.snapshot import Replica


class RouteSizes:
    """Answers for one target state and one actual state."""

    def __init__(self, target: TargetState, actual: ActualState) -> None:
        self._actual = actual
        self._booked: dict[str, int] = {}
        for booking in target.bookings:
            self._booked[booking.model] = max(self._booked.get(booking.model, 0), booking.context or 0)

    def of(self, model: ModelConfig, replicas: Iterable[Replica]) -> EngineSize:
        """Returns the most that any of its engines has or, while it has none, would have on an empty device.

        A written context counts at once, though engines take it up only when they are idle.
        """
        if not model.runs_engines:
            return EngineSize()
        engines = [EngineSize(one.context or 0, one.slots) for one in replicas if not one.is_provider]
        sizes = engines or self._on_empty_devices(model) or [EngineSize(model.context, model.slots)]
        context = model.written_context or max(size.context for size in sizes)
        return EngineSize(max(context, self._booked.get(model.name, 0)), max(size.slots for size in sizes))

    def _on_empty_devices(self, model: ModelConfig) -> list[EngineSize]:
        if not (metadata := self._actual.metadata(model)):
            return []
        written = frozenset(model.model_fields_set)
        sizes = (_alone(model, written, metadata, device) for device in devices_for(model, self._kinds, metadata))
        return [size for size in sizes if size]

    @cached_property
    def _kinds(self) -> list[Device]:
        devices = (status.device for status in self._actual.devices)
        return list({(one.kind, one.type, one.bookable): one for one in devices}.values())


@lru_cache(maxsize=4096)
def _alone(model: ModelConfig, written: frozenset[str], metadata: ModelMetadata, device: Device) -> EngineSize | None:
    """`written` is part of the cache's key, since models are equal whether or not their defaults are written out."""
    with suppress(SlotbookError):  # The model cannot run on such a device.
        return engine_spec(model, metadata, (device,), device.memory_bytes).size()
    return None
