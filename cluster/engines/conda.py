"""Installs a pinned conda-forge package into the cache, on a machine that need not have conda."""

import asyncio
import errno
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from cluster.common.errors import SlotbookError

_COMPLETE = ".complete"


@dataclass(frozen=True)
class Package:
    """One build of a conda-forge package. Its `flavour` is the start of the build string, such as `cpu`."""

    name: str
    version: str
    flavour: str

    def prefix(self, root: Path) -> Path:
        return root / f"{self.name}-{self.version}-{self.flavour}"


def find(package: Package, root: Path, program: str) -> Path | None:
    """Returns the path of one of the package's programs, or None unless the package is completely installed."""
    prefix = package.prefix(root)
    path = prefix / "bin" / program
    return path if (prefix / _COMPLETE).exists() and path.exists() else None


def install(package: Package, root: Path, program: str, *, otherwise: str) -> None:
    """Installs the package under `root`, unless `program` is there. An error ends with the advice in `otherwise`."""
    prefix = package.prefix(root)
    with FileLock(root / f"{prefix.name}.lock"):
        if find(package, root, program):  # Whoever had the lock first has installed it, and may be running it.
            return
        shutil.rmtree(prefix, ignore_errors=True)
        try:
            asyncio.run(_install(package, prefix, root / "packages"))
        except Exception as error:  # The errors of rattler share no base class.
            if os.strerror(errno.ENOSPC) in str(error):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(root)) from error
            raise SlotbookError(
                f"Could not install {package.name} {package.version} from conda-forge: "
                f"{' '.join(str(error).split())[:300]}. The first start needs the network and free disk "
                f"space: check both and try again, or {otherwise}."
            ) from error
        (prefix / _COMPLETE).touch()


async def _install(package: Package, prefix: Path, downloads: Path) -> None:
    import rattler  # It is large, and is needed only once.

    records = await rattler.solve(
        ["conda-forge"],
        [f"{package.name} =={package.version} {package.flavour}*"],
        gateway=rattler.Gateway(cache_dir=downloads),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(
        records, prefix, cache_dir=downloads, execute_link_scripts=False, show_progress=sys.stderr.isatty()
    )
