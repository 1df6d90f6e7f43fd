"""What a deployed driver asks of the ledger: to take over, and what the cluster's size should be."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from importlib.metadata import version
from types import MappingProxyType

from cluster.common.errors import SlotbookError
from cluster.config.models import ModelConfig
from cluster.config.schema import Config
from cluster.config.secrets import require_oidc_secret, require_provider_keys
from cluster.control.webhooks.signing import require_secrets
from cluster.ledger.decisions import catalog, limits, progress, sign_ins
from cluster.ledger.desks.desk import LEDGER, Desk
from cluster.ledger.memo import Memo
from cluster.ledger.records import Event
from cluster.ledger.state import LedgerState
from cluster.protocol.demand import GpuDemand, gpu_demand
from cluster.protocol.devices import Device
from cluster.protocol.engines import DeviceStatus
from cluster.protocol.reconcile import ActualState

_FIXED = ("host", "port", "peer_port", "state_dir", "node_labels", "book_cpus", "simulate")
_LACKING_FOR = timedelta(seconds=10)
"""Requests that find no device at all are refused at once, so their demand comes and goes."""


@dataclass(frozen=True)
class Handover:
    term: int
    observed: ActualState
    """As the last driver saw it. In a new cluster, the booked devices, none of which has an owner yet."""
    was_autoscaling: bool = False


class DriverDesk(Desk):
    _is_deployed = _is_being_removed = False
    _noted: object = None
    _driver_heard_at: datetime | None = None
    _lacked_at: Mapping[str, datetime] = MappingProxyType({})

    async def release(self) -> str:
        return version("slotbook")

    async def models_before(self, config: Config) -> tuple[ModelConfig, ...]:
        """Refuses a configuration that cannot follow the present one."""
        _require_changeable(self._config, config)
        return self._config.models if self._is_deployed else ()

    async def take_over(self, config: Config, operator_sha256: str | None) -> Handover:
        """It changes nothing if it refuses. With nothing to change it writes nothing, so a full disk is no obstacle."""
        if self._is_being_removed:
            raise SlotbookError("Slotbook is being removed. Let `slotbook undeploy` finish, or run it again, first.")
        _require_changeable(self._config, config)
        require_provider_keys(config.models)
        require_oidc_secret(config.oidc)
        require_secrets(config.webhooks)
        boot = replace(self._boot, operator_sha256=operator_sha256)

        def adopt(books: LedgerState, now: datetime) -> Iterator[Event]:
            catalog.require_kept(self._config.models, config.models, books)
            yield from progress.adopt_operator_key(books, operator_sha256)
            yield from limits.adopt_file(books, config.capacity)
            yield from sign_ins.end_unmapped(books, config.oidc)

        await self._commit(LEDGER, adopt)
        if not self._is_deployed or (boot, config) != (self._boot, self._config):
            Memo(boot, config, self._observed, self._outlook).save(self._paths)
        was_autoscaling = self._config.cluster.autoscale is not None
        self._config, self._boot, self._is_deployed = config, boot, True
        self._known_catalog = self._known_callers = None
        return Handover(self._begin_term(), self._observed or self._booked_devices(), was_autoscaling)

    async def begin_removal(self) -> Handover:
        self._is_being_removed = True
        return Handover(self._begin_term(), self._observed or ActualState())

    async def confirm(self) -> None:
        """Like every call, it is refused to a driver that has been superseded. Ray's own calls are not."""

    async def needs(self, surplus: frozenset[str], faults: tuple[str, ...]) -> GpuDemand:
        """Those of the `surplus` devices that have no booking go off sale, and their engines stop."""
        self._driver_heard_at = self._clock()
        async with self._writer.turn:  # or a sale that is being written could have one of them
            booked = frozenset(d for d, timeline in self._books.calendar.timelines.items() if timeline.claims)
            self._withheld, self._driver_faults = surplus - booked, faults
        ahead = self._config.cluster.autoscale.ahead if self._config.cluster.autoscale else timedelta(0)
        coming = self._books.calendar.due(self._clock() + ahead)
        observed = self._observed or ActualState()
        return gpu_demand(self._catalog.models, coming, booked, observed, self._lacked_at, self._books.drained)

    def _note_what_runs(self) -> None:
        now = self._driver_heard_at = self._clock()
        engines = self._observed.engines if self._observed and self._lacked_at else ()
        placed = {engine.spec.model.name for engine in engines if engine.state == "loading"}
        recent = {model: at for model, at in self._lacked_at.items() if now - at < _LACKING_FOR and model not in placed}
        self._lacked_at = recent | dict.fromkeys(self._outlook.lacking, now)
        if not (self._is_deployed and (observed := self._observed)):
            return
        news = [
            (s.device.id, s.state, [(e.spec.id, e.state, e.generation) for e in s.engines]) for s in observed.devices
        ]
        if (news, self._outlook.settled) != self._noted:
            self._noted = (news, self._outlook.settled)
            Memo(self._boot, self._config, observed, self._outlook).try_to_save(self._paths)

    def _booked_devices(self) -> ActualState:
        timelines, cause = self._books.calendar.timelines, "Its node has not joined yet."
        seen = (stamp.value for name, stamp in self._books.devices.items() if timelines[name].claims)
        devices = (Device(one.device, one.node, "gpu", one.device_type, 0, one.bookable) for one in seen)
        return ActualState(tuple(DeviceStatus(device, "unreachable", cause) for device in devices))


def _require_changeable(old: Config, new: Config) -> None:
    changed = [f"cluster.{key}" for key in _FIXED if getattr(old.cluster, key) != getattr(new.cluster, key)]
    if changed := changed + ["ledger"] * (old.ledger != new.ledger):
        raise SlotbookError(
            f"{' and '.join(changed)} cannot change while Slotbook is deployed. Change it back, or run "
            "`slotbook undeploy` first."
        )
