"""Runs `slotbook` commands in forks of a process that has already imported them.

A command spends most of its time importing, and the tests run about a hundred. Each fork still has its own
environment, folder, output and exit status. The tests of the CLI and of the quick start run the real executable.
"""

import json
import os
import subprocess
import sys
import tempfile
import threading
import traceback
from functools import cache
from pathlib import Path

from tests.support.locations import ROOT

_one_at_a_time = threading.Lock()


def run_forked(command, env, cwd):
    """Returns what `subprocess.run` would with `capture_output` and `text`."""
    with _one_at_a_time, tempfile.TemporaryDirectory() as folder:
        parent, outputs = _parent(), [Path(folder, name) for name in ("stdout", "stderr")]
        try:
            print(json.dumps([command, env, cwd, outputs], default=str), file=parent.stdin, flush=True)
            status = int(parent.stdout.readline())
        except BaseException:  # After a timeout, the next command would read this one's status.
            _parent.cache_clear()
            raise
        return subprocess.CompletedProcess(command, status, *(path.read_text() for path in outputs))


@cache
def _parent():
    """Starts the process that forks. It ends when its input closes, with the tests."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-m", __name__], cwd=ROOT, text=True, **pipes)


def _fork_on_request():
    import dateparser.date  # noqa: F401  (Commands import it late, because it is slow.)

    from cluster.cli.main import main

    for line in sys.stdin:
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        else:
            _become(main, *json.loads(line))


def _become(main, command, env, cwd, outputs):
    status = 1
    try:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for descriptor, path in enumerate(outputs, start=1):
            os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
        os.chdir(cwd)
        os.environ.clear()
        os.environ.update(env)
        sys.argv = command
        main()
    except SystemExit as ended:
        status = ended.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


if __name__ == "__main__":
    _fork_on_request()
