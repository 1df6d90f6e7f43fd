"""Slotbook inside the test's process, with the methods that the system tests use on a real `slotbook up`."""

import psutil

from cluster.common.paths import Paths
from cluster.common.processes import is_alive
from cluster.devices.node import cpu_of, find_devices
from tests.support.server import SLOTBOOK, run_cli, with_title
from tests.support.standalone import OPERATOR_KEY, Standalone


class WithoutRay(Standalone):
    """Serves a configuration with the real ledger, gateway and engines, and the user's cache of models.

    Only one Ray cluster runs at a time, and an idle one takes a third of a core. So a test that is slow for reasons
    that have nothing to do with Ray uses this, and runs beside the tests that need Ray.
    """

    def __init__(self, folder, config, simulate=0):
        self.folder, self.state = folder, folder / "state"
        self.state.mkdir()
        devices = find_devices("node", simulate) if simulate else [cpu_of("node", bookable=True)]
        super().__init__(Paths.find(self.state), devices, **config)

    def cli(self, *arguments, key=None, check=True):
        return run_cli(SLOTBOOK, arguments, self.env(key or OPERATOR_KEY), self.folder, check)

    def processes(self, title):
        """Returns the engines' processes whose command line holds `title`."""
        return with_title(filter(is_alive, psutil.Process().children(recursive=True)), title)
