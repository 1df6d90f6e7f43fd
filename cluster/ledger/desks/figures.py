"""The ledger's part of /metrics. It passes on the driver's too, which no gateway can reach."""

from collections.abc import Iterator, Sequence

from cluster.common.metrics import MetricSample
from cluster.ledger.desks.fleet import FleetDesk
from cluster.ledger.views import figures as views


class FigureDesk(FleetDesk):
    _happenings: views.Happenings
    _drivers_figures: Sequence[MetricSample] = ()

    async def note_figures(self, figures: Sequence[MetricSample]) -> None:
        """The driver's, each time in full."""
        self._drivers_figures = figures

    def _figures(self, *, has_driver: bool) -> Iterator[MetricSample]:
        yield MetricSample("driver_up", (), has_driver)
        yield MetricSample("faults", (), len(self._desired().faults))
        yield MetricSample("ledger_writable", (), self._writer.fault is None)
        yield MetricSample("ledger_write_seconds", (), self._writer.times.value())
        yield from self._drivers_figures
        if self._observed:
            self._happenings.forget_all_but(self._catalog.models, self._observed.caches)
            yield from views.of_fleet(
                self._fleet(), self._clock(), nodes_come_and_go=self._config.cluster.autoscale is not None
            )
        yield from self._happenings.figures(self._catalog.models)
