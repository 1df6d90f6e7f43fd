"""Runs the real promtool, from PATH or else from Debian's package. conda-forge's Prometheus lacks it."""

import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from cluster.common.paths import Paths

_PACKAGES = ("promtool", "prometheus")
"""Until Debian 12 it came with the server."""


def promtool(*arguments, given=None):
    """Runs one of its commands for files, which connect to nothing, and returns the output."""
    done = subprocess.run([_find(), *arguments], input=given, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@cache
def _find():
    program = Path(shutil.which("promtool") or Paths.find().engines / "promtool")
    if not program.exists():
        assert shutil.which("apt-get"), "Put promtool on PATH. It comes with Prometheus."
        program.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=program.parent) as folder:
            _unpack(Path(folder)).replace(program)
    return program


def _unpack(folder):
    """Fetches the package with apt lists of its own, so it needs no root, installs nothing and starts no server."""
    (folder / "lists/partial").mkdir(parents=True)
    apt = ["apt-get", "-qq", "-o", f"Dir::State::Lists={folder}/lists", "-o", f"Dir::Cache={folder}"]
    subprocess.run([*apt, "update"], check=True)
    is_fetched = any(subprocess.run([*apt, "download", name], cwd=folder).returncode == 0 for name in _PACKAGES)
    assert is_fetched, "apt-get could not fetch promtool. Put it on PATH; it comes with Prometheus."
    subprocess.run(["dpkg-deb", "--extract", *folder.glob("*.deb"), folder], check=True)
    return folder / "usr/bin/promtool"
