"""Under `slotbook deploy` the ledger outlives its drivers. A session hands it from one driver to the next.

It also tells the driver how many GPUs the cluster needs.
"""

import logging
import pickle
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from cluster.booking.calendar import Calendar
from cluster.common import files
from cluster.common.errors import SlotbookError, explain
from cluster.common.paths import Paths
from cluster.config.models import ModelConfig
from cluster.config.schema import Config
from cluster.config.secrets import require_secrets
from cluster.control.common.service import LEDGER
from cluster.control.devices import DEVICES, drained_devices
from cluster.control.hosts.records import is_host
from cluster.control.plane.control_plane import ControlPlane, adopt_configuration
from cluster.control.provider_keys import PROVIDER_KEYS
from cluster.ledger.state import Events, LedgerState
from cluster.protocol.actual_state import ActualState
from cluster.protocol.booking import NEVER
from cluster.protocol.callers import BootInfo
from cluster.protocol.demand import GpuDemand, gpu_demand
from cluster.protocol.devices import Device
from cluster.protocol.engines import DeviceStatus
from cluster.protocol.reconcile import ReconcileStatus

logger = logging.getLogger(__name__)
_CHECKPOINT_FILE = "ledger.memo"
_FIXED = ("host", "port", "peer_port", "state_dir", "node_labels", "book_cpus", "simulate")
"""These settings of `cluster` cannot change while Slotbook is deployed."""
_SAVE_PAUSE = timedelta(milliseconds=2)
"""A checkpoint follows the last one no sooner than this for each device."""
_LACKING_FOR = timedelta(seconds=10)
"""A request that finds no device is refused at once, so its demand comes and goes. It is remembered this long."""


@dataclass(frozen=True)
class Handover:
    """A handover is what a new driver starts from."""

    term: int
    observed: ActualState
    """The last driver saw this state. In a new cluster it has the booked devices, none of which has an owner yet."""
    was_autoscaling: bool = False


@dataclass(frozen=True)
class RestartCheckpoint:
    """A checkpoint has what a deployed ledger must know again when Ray restarts it, but is not for the log.

    Ray would hand the new ledger the first driver's configuration, and there may be no driver to say what runs.
    """

    boot: BootInfo
    config: Config
    actual: ActualState | None
    status: ReconcileStatus
    is_deployed: bool = True
    """Under `up` there is a checkpoint only once the configuration has been reloaded."""

    @classmethod
    def find(cls, paths: Paths, boot: BootInfo) -> "RestartCheckpoint | None":
        # The run folder is private. An upgrade saves the checkpoint anew, so one that names unknown code is stale.
        with suppress(FileNotFoundError, AttributeError):
            found: RestartCheckpoint = pickle.loads((paths.run / _CHECKPOINT_FILE).read_bytes())
            return found if found.boot.id == boot.id else None
        return None

    def save(self, paths: Paths) -> None:
        files.replace(paths.run / _CHECKPOINT_FILE, pickle.dumps(self))


class DriverSession:
    """A session is the ledger's side of its dealings with deployed drivers."""

    def __init__(self, plane: ControlPlane, paths: Paths, begin_term: Callable[[], int]) -> None:
        self._plane, self._paths, self._begin_term = plane, paths, begin_term
        self._is_being_removed = False
        self._saved: object = None
        self._saved_at = NEVER
        self._lacked_at: dict[str, datetime] = {}
        """Each of these models wanted another engine and found no capacity, most recently at that time."""
        self._asked_at: dict[tuple[str, bool], datetime] = {}
        """Likewise, a request waited for each of these models, and may go to a host that is trusted, or is not."""

    async def models_before(self, config: Config) -> tuple[ModelConfig, ...]:
        """Returns the models that are deployed now, or refuses a configuration that cannot follow the present one.

        A driver asks this first, since an upgrade replaces the ledger before `take_over` could refuse.
        """
        self._require_usable(config)
        return self._plane.config.models if self._plane.is_deployed else ()

    async def take_over(self, config: Config, operator_sha256: str | None, config_file: str | None = None) -> Handover:
        """Adopts a new driver's configuration and begins its term, which fences out every earlier driver.

        A refusal changes nothing. If there is nothing to change it writes nothing, so a full disk is no obstacle.
        """
        plane = self._plane
        if self._is_being_removed:
            raise SlotbookError("Slotbook is being removed. Let `slotbook undeploy` finish, or run it again, first.")
        self._require_usable(config)
        boot = replace(plane.boot, operator_sha256=operator_sha256, config_file=config_file)

        def adopt(state: LedgerState, now: datetime) -> Events:
            plane.catalog.require_kept_by(config.models)  # A booking may have been sold meanwhile.
            yield from adopt_configuration(state, config, boot)

        await plane.commit(LEDGER, adopt)
        if not plane.is_deployed or (boot, config) != (plane.boot, plane.config):
            replace(self.checkpoint(), boot=boot, config=config).save(self._paths)
        was_autoscaling = plane.config.cluster.autoscale is not None
        plane.config, plane.boot, plane.is_deployed = config, boot, True
        return Handover(self._begin_term(), plane.cluster.actual or _booked_devices(plane.state), was_autoscaling)

    def _require_usable(self, config: Config) -> None:
        _require_changeable(self._plane.config, config)
        require_secrets(config, config.models, self._plane.state[PROVIDER_KEYS])
        self._plane.catalog.require_kept_by(config.models)

    def begin_removal(self) -> Handover:
        self._is_being_removed = True
        return Handover(self._begin_term(), self._plane.cluster.actual or ActualState())

    async def withhold_and_get_demand(self, surplus: frozenset[str], faults: tuple[str, ...]) -> GpuDemand:
        """Returns the demand for GPUs.

        The `surplus` devices that have no booking go off sale, and their engines stop.
        """
        plane, calendar = self._plane, self._plane.state[Calendar]
        plane.driver_heard_at = plane.clock()
        async with plane.writer.lock:  # Without it, a sale that is being written could have one of the devices.
            booked = frozenset(device for device, timeline in calendar.timelines.items() if timeline.claims)
            plane.cluster.withheld, plane.driver_faults = surplus - booked, faults
        ahead = plane.config.cluster.autoscale.ahead if plane.config.cluster.autoscale else timedelta(0)
        coming, actual = calendar.due(plane.clock() + ahead), plane.cluster.actual or ActualState()
        return gpu_demand(plane.models, coming, booked, actual, self._lacked_at, drained_devices(plane.state))

    def lacking(self, is_trusted: bool) -> list[str]:
        """Returns the models that have lately found no capacity for an engine that is worth renting such a host for."""
        kept = {name for name, model in self._plane.models.items() if is_trusted and model.written_min_replicas}
        return [model for model in self._lacked_at if model in kept or (model, is_trusted) in self._asked_at]

    def note_observed(self, before: ActualState, actual: ActualState, status: ReconcileStatus) -> None:
        """Notes which models lack capacity, and saves a checkpoint if one is due."""
        now = self._plane.driver_heard_at = self._plane.clock()
        placed = _placed(before, actual) if self._lacked_at else set()
        recent = {model: at for model, at in self._lacked_at.items() if now - at < _LACKING_FOR and model not in placed}
        self._lacked_at = recent | dict.fromkeys(status.lacking, now)
        asked = self._asked_at.items()
        self._asked_at = {key: at for key, at in asked if now - at < _LACKING_FOR and key[0] not in placed}
        self._asked_at |= {(model, True): now for model in self._plane.gateways.waiting_s(now)}
        opted_in = self._plane.gateways.opted_in_waiting_s(now).keys() - status.enough_on_untrusted_hosts
        self._asked_at |= {(model, False): now for model in opted_in}
        self.save_checkpoint()

    def save_checkpoint(self) -> None:
        """Saves one if a device or an engine has changed state. That is slow in a large cluster, and so is rarer."""
        plane, now = self._plane, self._plane.clock()
        actual, settled = plane.cluster.actual, plane.cluster.status.settled
        if not (plane.is_deployed and actual) or timedelta(0) <= now - self._saved_at < _SAVE_PAUSE * len(
            actual.devices
        ):
            return
        running = [
            (s.device.id, s.state, [(e.spec.id, e.state, e.generation) for e in s.engines]) for s in actual.devices
        ]
        if (running, settled) != self._saved:
            self._saved, self._saved_at = (running, settled), now
            try:
                self.checkpoint().save(self._paths)
            except OSError as error:
                logger.error("The ledger could not note what runs. %s", explain(error))

    def save_reloaded(self, config: Config) -> None:
        replace(self.checkpoint(), config=config, is_deployed=self._plane.is_deployed).save(self._paths)

    def checkpoint(self) -> RestartCheckpoint:
        plane = self._plane
        return RestartCheckpoint(plane.boot, plane.config, plane.cluster.actual, plane.cluster.status)


def _booked_devices(state: LedgerState) -> ActualState:
    booked = (stamp.value for name, stamp in state[DEVICES].items() if state[Calendar].timelines[name].claims)
    seen = (one for one in booked if not is_host(state, one.node))
    devices = (Device(one.device, one.node, "gpu", one.device_type, 0, one.bookable) for one in seen)
    return ActualState(tuple(DeviceStatus(device, "unreachable", "Its node has not joined yet.") for device in devices))


def _require_changeable(old: Config, new: Config) -> None:
    changed = [f"cluster.{key}" for key in _FIXED if getattr(old.cluster, key) != getattr(new.cluster, key)]
    if changed := changed + ["ledger"] * (old.ledger != new.ledger):
        raise SlotbookError(
            f"{' and '.join(changed)} cannot change while Slotbook is deployed. Change it back, or run "
            "`slotbook undeploy` first."
        )


def _placed(before: ActualState, actual: ActualState) -> set[str]:
    """Returns the models that are getting an engine. A small one may load between two observations."""
    known = {engine.spec.id for engine in before.changed_since(actual).engines}
    new = [engine for engine in actual.changed_since(before).engines if engine.spec.id not in known]
    return {engine.spec.model.name for engine in (*new, *actual.loading)}
