"""Installs conda-forge's programs into the user's cache, for tests that may run at the same time."""

from cluster.common.paths import Paths
from cluster.engines import conda


def installed(package, program):
    """Returns the program's path."""
    root = Paths.find().engines
    conda.install(package, root, program, otherwise="run these tests where conda-forge can be reached")
    return conda.find(package, root, program)
