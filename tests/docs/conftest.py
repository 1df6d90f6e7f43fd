import os
import sys
from pathlib import Path

import pytest

from tests.support.server import Server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A server that is not started yet, in a folder that is set up as the manual's reader has it."""
    folder = tmp_path_factory.mktemp("manual")
    (folder / ".venv").symlink_to(sys.prefix)
    # The operator's guide names its state directory `trial`. The other pages use the default, so that leads there too.
    (folder / "slotbook").symlink_to("trial")
    env = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "XDG_DATA_HOME": str(folder),
        "no_proxy": "127.0.0.1",
    }
    with Server(folder, state=folder / "trial", env=env) as server:
        yield server
