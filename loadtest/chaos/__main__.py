"""Injects seeded faults into a head, two workers and two hosts under load, and checks that nothing was lost.

Run it as root with `python -m loadtest.chaos`.
"""

import argparse
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from cluster.common.units import MIB
from loadtest.chaos import network, trial
from loadtest.chaos.deployment import ChaosDeployment
from loadtest.chaos.plan import WEIGHTS, plan

_DISK_BYTES = 256 * MIB


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m loadtest.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="repeats the order of the faults, and their lengths")
    parser.add_argument("--count", type=int, default=100, help="of faults")
    parser.add_argument(
        "--kinds", nargs="+", choices=WEIGHTS, default=list(WEIGHTS), metavar="KIND", help="%(choices)s"
    )
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="copy the logs and the state directory here")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.count < 1:
        parser.error("--count must be at least 1")
    return options


def outside() -> int:
    """Runs this program again in new namespaces, and returns its exit status."""
    network.require_support()
    # Leaving the cluster's context removes its folders in /tmp.
    with tempfile.TemporaryDirectory(prefix="chaos-") as folder, ChaosDeployment(Path(folder)).ray:
        command = [sys.executable, "-u", "-m", "loadtest.chaos", *sys.argv[1:], f"--inside={folder}"]
        return subprocess.run(network.isolated(command), stdin=subprocess.DEVNULL).returncode


def inside(options: argparse.Namespace) -> int:
    """Builds the network and a small disk within the namespaces, and runs the trial."""
    ray = (deployment := ChaosDeployment(options.inside)).ray
    network.wire(ray.nodes, ray.folder)
    network.mount_disk(ray.state, _DISK_BYTES)
    try:
        return 0 if trial.run(deployment, plan(options.seed, options.count, options.kinds), options.seed) else 1
    finally:
        ray.kill()
        for host in deployment.hosts:
            host.kill()
        if options.keep:
            shutil.copytree(ray.folder, options.keep, dirs_exist_ok=True)
            for logs in ray.logs():
                shutil.copytree(logs, options.keep / logs.parent.name, dirs_exist_ok=True)


if __name__ == "__main__":
    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    sys.exit(inside(options) if (options := parse()).inside else outside())
