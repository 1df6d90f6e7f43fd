"""Installs a second build of Slotbook beside this one, changed in the ways in which a next release would be."""

import ast
import re
import shutil
import sys
import sysconfig
import venv
from pathlib import Path

from tests.support.locations import ROOT

MARK = "<!-- The next build -->"
_NEW_CLASS = "cluster/protocol/novelty.py"
_WITH_A_NEW_FIELD = {
    "cluster/config/models.py": ["ModelConfig"],
    "cluster/protocol/engines.py": ["EngineStatus", "DeviceStatus"],
    "cluster/protocol/heartbeat.py": ["Heartbeat", "HeartbeatReply", "Peer"],
    "cluster/protocol/snapshot.py": ["Snapshot", "Route"],
}


def install_next_build(environment):
    """Makes a virtual environment with its own copy of the source, which shares this one's dependencies."""
    venv.create(environment, symlinks=True)
    source = environment / "source"
    for package in ("cluster", "serve_app"):
        shutil.copytree(ROOT / package, source / package)
    _change(source)
    (site,) = environment.glob("lib/python*/site-packages")
    first = f"import sys; sys.path.insert(0, {str(source)!r})"  # PYTHONPATH may name this build.
    (site / "slotbook.pth").write_text(f"{first}\nimport site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")
    script = (Path(sys.executable).parent / "slotbook").read_text().partition("\n")[2]
    (environment / "bin/slotbook").write_text(f"#!{environment}/bin/python\n{script}")
    (environment / "bin/slotbook").chmod(0o755)


def _change(source):
    (source / _NEW_CLASS).write_text("from typing import NamedTuple\nclass Novelty(NamedTuple):\n    size: int = 1\n")
    for file, classes in _WITH_A_NEW_FIELD.items():
        module = ast.parse((source / file).read_text())
        module.body.insert(1, ast.parse("from cluster.protocol.novelty import Novelty").body[0])
        for found in (node for node in module.body if isinstance(node, ast.ClassDef) and node.name in classes):
            found.body += ast.parse("novelty: Novelty = Novelty()").body
        (source / file).write_text(ast.unparse(module))
    with (source / "cluster/common/fence.py").open("a") as fence:  # Every actor gains a method.
        fence.write("\n    def novelty(self) -> None: ...\n")
    projection = source / "cluster/ledger/projection.py"
    projection.write_text(re.sub(r"projection-\d+", "projection-999", projection.read_text()))
    page = source / "serve_app/console/static/index.html"
    page.write_text(page.read_text() + MARK)
