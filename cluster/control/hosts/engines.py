"""The ledger remembers the engines that it asked each host to start, and believes in no others."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

from cluster.common.errors import Conflict
from cluster.config.models import ModelConfig
from cluster.protocol.engines import EngineSpec, EngineStatus
from cluster.protocol.hosts import HostReport

_SHOWN_WITHIN = timedelta(seconds=30)
_STARTS = 3
"""An owner may try this many starts, each for as long as the model's `start_timeout`."""


@dataclass(frozen=True)
class AskedEngine:
    spec: EngineSpec
    created_at: datetime
    loras: Mapping[str, ModelConfig] = field(default_factory=dict)
    awaited_since: datetime | None = None
    """The host has not shown the engine since it was asked, at this time, to start or wake it."""
    error: str | None = None
    """The engine counts as failed for this reason, whatever the host says."""
    failed_at: datetime | None = None
    unready_since: datetime | None = None
    stalled: int | None = None
    """This generation was to be restarted, so it is not ready, whatever the host says."""

    def is_overdue(self, now: datetime) -> bool:
        if self.awaited_since:
            return now - self.awaited_since > _SHOWN_WITHIN
        return now - (self.unready_since or now) > _STARTS * self.spec.model.start_timeout

    def stand_in(self) -> EngineStatus:
        """Stands for the engine until the host shows it, so that its memory is not given out again meanwhile."""
        since, size = self.failed_at or self.awaited_since or self.created_at, self.spec.footprint.total_bytes
        return EngineStatus(
            self.spec, "failed" if self.error else "loading", since, self.created_at, size, error=self.error
        )


class AskedEngines(dict[str, AskedEngine]):
    """Holds one host's engines by their ids."""

    def start(self, spec: EngineSpec, report: HostReport, now: datetime) -> None:
        shown = next((engine for engine in engines_in(report) if engine.spec.id == spec.id), None)
        if spec.id in self:
            if shown and shown.state == "sleeping":
                self[spec.id] = replace(self[spec.id], awaited_since=now, error=None, failed_at=None)
        elif shown:
            raise Conflict("no_capacity", f"An earlier engine {spec.id} is still stopping.")
        else:
            self[spec.id] = AskedEngine(spec, now, spec.model.loras, now)

    def restart(self, engine_id: str, generation: int, now: datetime) -> None:
        if asked := self.get(engine_id):
            self[engine_id] = replace(asked, stalled=generation, unready_since=asked.unready_since or now)

    def set_loras(self, engine_id: str, model: ModelConfig) -> None:
        if engine_id in self:
            self[engine_id] = replace(self[engine_id], loras=model.loras)

    def fail(self, engine_id: str, error: str, now: datetime) -> None:
        if engine_id in self:
            self[engine_id] = replace(self[engine_id], error=error, failed_at=now)

    def stop(self, engine_id: str) -> None:
        """Forgets an engine that is only a stand-in. Any other is kept until the host no longer shows it."""
        if engine_id in self and (self[engine_id].awaited_since or self[engine_id].error):
            del self[engine_id]

    def follow(self, report: HostReport, now: datetime, *, is_first: bool) -> None:
        """Notes which engines have come and gone. A start that was sent down an earlier tunnel may be lost."""
        engines = {engine.spec.id: engine for engine in engines_in(report)}
        for name, asked in list(self.items()):
            shown = engines.get(name)
            if asked.awaited_since and not is_first and (not shown or shown.state == "sleeping"):
                continue
            if not shown:
                del self[name]
            else:
                is_unready = shown.state in ("loading", "restarting") or shown.generation == asked.stalled
                unready_since = (asked.unready_since or now) if is_unready else None
                self[name] = replace(asked, awaited_since=None, unready_since=unready_since)

    def fail_overdue(self, now: datetime) -> bool:
        """Fails the engines that the host ignores or loads for ever, as they keep their models from running elsewhere.

        Returns whether there were any.
        """
        late = [name for name, asked in self.items() if not asked.error and asked.is_overdue(now)]
        for name in late:
            self.fail(name, f"Engine {name} was not started in time by its host.", now)
        return bool(late)


def engines_in(report: HostReport) -> Iterator[EngineStatus]:
    return (engine for status in report.devices for engine in (*status.engines, *status.asleep))
