"""Installs conda-forge's programs into the user's cache, for tests that may run at the same time."""

from filelock import FileLock

from cluster.common.paths import Paths
from cluster.engines import conda


def installed(package, program):
    """Returns the program's path."""
    root = Paths.find().engines
    with FileLock(root / f"{program}.lock"):  # A second installation would first remove the one that is running.
        if not conda.find(package, root, program):
            conda.install(package, root, otherwise="run these tests where conda-forge can be reached")
    return conda.find(package, root, program)
