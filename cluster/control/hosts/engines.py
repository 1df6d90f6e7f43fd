"""The ledger remembers the engines that it asked each host to start, and believes in no others."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

from cluster.common.errors import Conflict
from cluster.config.models import ModelConfig
from cluster.protocol.engines import EngineSpec, EngineStatus
from cluster.protocol.hosts import HostReport

_SHOWN_WITHIN = timedelta(seconds=30)
_NOT_STARTED = "Its host did not start it."


@dataclass(frozen=True)
class AskedEngine:
    spec: EngineSpec
    created_at: datetime
    loras: Mapping[str, ModelConfig] = field(default_factory=dict)
    awaited_since: datetime | None = None
    """The host has not shown the engine since it was asked, at this time, to start or wake it."""
    error: str | None = None
    """The host refused to start it, for this reason."""

    def stand_in(self) -> EngineStatus:
        """Stands for the engine until the host shows it, so that its memory is not given out again meanwhile."""
        since, size = self.awaited_since or self.created_at, self.spec.footprint.total_bytes
        return EngineStatus(
            self.spec, "failed" if self.error else "loading", since, self.created_at, size, error=self.error
        )


class AskedEngines(dict[str, AskedEngine]):
    """Holds one host's engines by their ids."""

    def start(self, spec: EngineSpec, report: HostReport, now: datetime) -> None:
        if spec.id in self:
            self[spec.id] = replace(self[spec.id], awaited_since=now)
        elif any(engine.spec.id == spec.id for engine in engines_in(report)):
            raise Conflict("no_capacity", f"An earlier engine {spec.id} is still stopping.")
        else:
            self[spec.id] = AskedEngine(spec, now, spec.model.loras, now)

    def set_loras(self, engine_id: str, model: ModelConfig) -> None:
        if engine_id in self:
            self[engine_id] = replace(self[engine_id], loras=model.loras)

    def refuse(self, engine_id: str, error: str) -> None:
        if engine_id in self and self[engine_id].awaited_since:
            self[engine_id] = replace(self[engine_id], error=error)

    def stop(self, engine_id: str) -> None:
        """Forgets an engine that was never shown. Any other is kept until the host no longer shows it."""
        if engine_id in self and self[engine_id].awaited_since:
            del self[engine_id]

    def follow(self, report: HostReport, *, is_first: bool) -> None:
        """Notes which engines have come and gone. A start that was sent down an earlier tunnel may be lost."""
        states = {engine.spec.id: engine.state for engine in engines_in(report)}
        for name, asked in list(self.items()):
            if asked.awaited_since and not is_first and states.get(name) in (None, "sleeping"):
                continue
            if name not in states:
                del self[name]
            elif asked.awaited_since:
                self[name] = replace(asked, awaited_since=None, error=None)

    def overdue(self, now: datetime) -> list[str]:
        """Marks the engines that the host has ignored as failed, and returns their ids."""
        late = [n for n, e in self.items() if e.awaited_since and not e.error and now - e.awaited_since > _SHOWN_WITHIN]
        for name in late:
            self.refuse(name, _NOT_STARTED)
        return late


def engines_in(report: HostReport) -> Iterator[EngineStatus]:
    return (engine for status in report.devices for engine in (*status.engines, *status.asleep))
