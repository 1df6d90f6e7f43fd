"""A folder's locked npm packages, installed once into the cache."""

import hashlib
import shutil
import subprocess

from cluster.common.paths import Paths


def installed(source):
    """Gives a copy of the folder, with its packages."""
    lock = hashlib.sha256((source / "package-lock.json").read_bytes()).hexdigest()[:12]
    folder = shutil.copytree(source, Paths.find().engines / f"npm-{lock}", dirs_exist_ok=True)
    if not (folder / "node_modules/.package-lock.json").exists():  # npm writes it last
        quiet = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier"]
        subprocess.run(["npm", "ci", *quiet], cwd=folder, check=True)
    return folder
