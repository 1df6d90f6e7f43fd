"""Installs a folder's locked npm packages into the cache, once."""

import hashlib
import subprocess

from filelock import FileLock

from cluster.common import files
from cluster.common.paths import Paths


def installed(source):
    """Returns a copy of the folder, with its packages."""
    lock = hashlib.sha256((source / "package-lock.json").read_bytes()).hexdigest()[:12]
    folder = Paths.find().engines / f"npm-{lock}"
    with FileLock(f"{folder}.lock"):  # Tests in other processes may want it at the same time.
        for file in source.iterdir():
            if file.is_file():
                files.replace(folder / file.name, file.read_bytes())  # A test may be running the old copy.
        if not (folder / "node_modules/.package-lock.json").exists():  # npm writes this file last.
            quiet = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier"]
            subprocess.run(["npm", "ci", *quiet], cwd=folder, check=True)
    return folder
