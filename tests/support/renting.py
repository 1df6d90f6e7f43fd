"""A world that rents from a cloud in memory. A machine's devices appear a minute after its start."""

from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from unittest import mock

from cluster.common.errors import SlotbookError, Unavailable
from cluster.control.hosts.records import HOSTS
from cluster.control.rentals import renter
from cluster.control.rentals.records import all_rentals
from cluster.launchers.launcher import NothingStarted
from cluster.protocol.devices import Device
from tests.support.builders import NOW, gpu
from tests.support.world import World

CPU = Device("cpu", "node", "cpu", "CPU", 1 << 30, bookable=False)
FLAVOR = {"name": "small", "gpu_type": "Simulated GPU", "gpu_memory": "24GiB", "hour_price": "1.20"}
COMMANDS = {verb: ["true"] for verb in ("start", "stop", "list")}
RENT = {"max_machines": 2, "max_spend": 100, "trusted": True, "flavors": [FLAVOR], "commands": COMMANDS}
GATEWAY = {"public_url": "http://127.0.0.1:1"}


@dataclass
class Machine:
    name: str
    flavor: str
    token: str
    started_at: datetime
    ends_at: datetime
    """This is its timeout, until it is stopped."""
    joins: bool = True


class Cloud:
    """It is a launcher that keeps its own account of what ran, by which the ledger's can be judged."""

    def __init__(self, clock):
        self.clock, self.machines, self.asked = clock, [], []
        self.faults = []
        """Each of the next starts gets one: refused, unsent, lost (its reply), broken (it never joins) or None."""
        self.failing = set()
        """These of stop and list fail."""

    @property
    def live(self):
        return [machine for machine in self.machines if self.clock() < machine.ends_at]

    async def start(self, host, flavor, timeout, token):
        self.asked.append(host)
        if (fault := self.faults.pop(0) if self.faults else None) == "refused":
            raise NothingStarted("No.")
        if fault != "unsent":
            self.machines.append(Machine(host, flavor, token, self.clock(), self.clock() + timeout, fault != "broken"))
        if fault in ("unsent", "lost"):
            raise SlotbookError("No answer.")

    async def stop(self, host):
        self._fail("stop")
        for machine in self.live:
            if machine.name == host:
                machine.ends_at = self.clock()

    async def running(self):
        self._fail("list")
        return frozenset(machine.name for machine in self.live)

    def _fail(self, verb):
        if verb in self.failing:
            raise SlotbookError(f"No {verb}.")


class RentingWorld(World):
    has_opted_in = False
    """The requests that wait may go to untrusted hosts."""

    def __init__(self, paths, devices="a", rent=(), **keys):
        super().__init__(paths, devices, **{"gateway": GATEWAY, "rent": RENT | dict(rent)} | keys)
        self.cloud, self.own = Cloud(self.clock), self.devices
        self.queued, self.running = set(), set()
        """Requests wait for these models, and run on these models' engines."""
        self.checked, self._served_at = set(), {}
        """One of Slotbook's own checks runs on these models' engines."""

    @property
    def rentals(self):
        """Returns them with the oldest first."""
        return all_rentals(self.state)[::-1]

    @property
    def reasons(self):
        return [rental.ending and rental.ending.value.reason for rental in self.rentals]

    @property
    def unmet(self):
        return " ".join(self.ledger.plane.cluster.rent.unmet.values())

    def configure(self, **changes):
        self.ledger.plane.config = self.config = self.config.model_copy(update=changes)

    async def look(self):
        up = [m for m in self.cloud.live if m.joins and self.clock() - m.started_at >= timedelta(minutes=1)]
        joined = [machine for machine in up if machine.name in self.state[HOSTS]]
        self.devices = [*self.own, *(device for machine in joined for device in self._devices_of(machine))]
        self.engines = {name: e for name, e in self.engines.items() if e.spec.devices[0] in self.devices}
        self._add_load(self.ledger.plane.gateways)
        await super().look()
        with mock.patch.object(renter, "Launcher", lambda config, url: self.cloud), suppress(Unavailable):
            await self.ledger.renter.step()
            await self.ledger.renter.until_quiet()

    async def run(self, seconds=0, minutes=0, step_s=20):
        for _ in range(-(-(seconds + 60 * minutes) // step_s)):
            self.clock.advance(seconds=step_s)
            await self.look()

    def _devices_of(self, machine):
        gpus, cpu = 2 if machine.flavor == "pair" else 1, replace(CPU, id=f"cpu-{machine.name}", node=machine.name)
        return [cpu, *(gpu(f"{machine.name}-{number}", machine.name) for number in range(gpus))]

    def _add_load(self, gateways):
        def record(beat, now):
            loads = dict(beat.loads)
            for name, load in beat.loads.items():
                if (model := name.partition("@")[0]) in self.running:
                    self._served_at[name] = now
                idle_s = min(load.idle_s, (now - self._served_at.get(name, NOW)).total_seconds())
                is_busy = model in self.running | self.checked
                loads[name] = replace(load, running=1, idle_s=0) if is_busy else replace(load, idle_s=idle_s)
            waiting = dict.fromkeys(self.queued, 5.0)
            beat = replace(
                beat, loads=loads, waiting_s=waiting, opted_in_waiting_s=waiting if self.has_opted_in else {}
            )
            return type(gateways).record_heartbeat(gateways, beat, now)

        gateways.record_heartbeat = record
