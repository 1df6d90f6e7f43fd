"""Sizes the engines of one plan, which may be a thousand of a few kinds."""

from collections.abc import Collection, Mapping
from operator import attrgetter

from cluster.config.models import ModelConfig
from cluster.devices.fit import engine_spec, least_bytes
from cluster.protocol.booking import DeviceSet, EngineSize
from cluster.protocol.devices import Device
from cluster.protocol.engines import EngineSpec
from cluster.protocol.models import ModelMetadata

_ID = attrgetter("id")


class Sizer:
    """Remembers sizes by the identity of models and metadata, and so must not outlive those."""

    def __init__(self, sold: Mapping[tuple[str, DeviceSet], EngineSize], booked: Collection[str]) -> None:
        self._sold, self._booked = sold, booked
        self._specs: dict[object, EngineSpec] = {}
        self._least: dict[object, float] = {}

    def least_bytes(self, model: ModelConfig, metadata: ModelMetadata | None, device: Device) -> float:
        if (key := (id(model), id(metadata), device.kind, device.memory_bytes)) not in self._least:
            self._least[key] = least_bytes(model, metadata, device)
        return self._least[key]

    def spec(
        self, model: ModelConfig, metadata: ModelMetadata | None, devices: tuple[Device, ...], free_bytes: int
    ) -> EngineSpec:
        ids = tuple(map(_ID, devices))
        return self.like(model, metadata, devices, ids, free_bytes).on(devices, ids)

    def like(
        self,
        model: ModelConfig,
        metadata: ModelMetadata | None,
        devices: tuple[Device, ...],
        ids: DeviceSet,
        free_bytes: int,
    ) -> EngineSpec:
        """Returns the engine that these devices would get, though it may name others of their kind.

        A booking that is not yet due takes no memory from other models, since its changeover can replace this.
        """
        sold = self._sold.get((model.name, ids))
        spec = self._sized(model, metadata, devices, free_bytes, sold)
        if sold and ids[0] not in self._booked and spec.footprint.total_bytes > free_bytes:
            return self._sized(model, metadata, devices, free_bytes, None)
        return spec

    def _sized(
        self,
        model: ModelConfig,
        metadata: ModelMetadata | None,
        devices: tuple[Device, ...],
        free_bytes: int,
        sold: EngineSize | None,
    ) -> EngineSpec:
        key = id(model), id(metadata), devices[0].kind, devices[0].type, devices[0].memory_bytes, free_bytes, sold
        if not (spec := self._specs.get(key)):
            spec = self._specs[key] = engine_spec(model, metadata, devices, free_bytes, sold)
        return spec

    def resized(self, spec: EngineSpec, free_bytes: int) -> EngineSpec:
        return self.spec(spec.model, spec.metadata, spec.devices, free_bytes)
