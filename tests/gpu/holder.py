"""Stands in for `vllm serve`: it answers /health, sleeps and wakes, and keeps the GPU's memory in a child process."""

import os
import signal
import socketserver
import subprocess
import sys
from http.server import BaseHTTPRequestHandler
from itertools import cycle
from pathlib import Path

from cluster.cli.trial.holder import HELD_BYTES, cuda_memory

CONTEXT = 1 << 28


def simulated_memory(folder):
    """Yields once the memory is taken, and then in turn once it is freed and taken again."""
    folder.mkdir(parents=True, exist_ok=True)
    for size in cycle([HELD_BYTES + CONTEXT, CONTEXT]):
        yield (folder / str(os.getpid())).write_text(str(size))


def hold():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    signal.alarm(600)  # whatever becomes of the test
    for _ in simulated_memory(Path(folder)) if (folder := os.environ.get("SIMULATED_MEMORY")) else cuda_memory():
        print(os.getpid(), flush=True)
        signal.sigwait([signal.SIGUSR1])


class Routes(BaseHTTPRequestHandler):
    def do_GET(self, status=200):
        self.wfile.write(b"HTTP/1.0 %d -\r\ncontent-length: 0\r\n\r\n" % status)

    def do_POST(self):
        """Sleeps or wakes. The variable SLEEP or WAKE_UP can say that it `fails`, `hangs` or `pretends`."""
        match os.environ.get(self.path.partition("?")[0].strip("/").upper()):
            case "fails":
                return self.do_GET(500)
            case "hangs":
                signal.pause()
            case None:
                self.server.holder.send_signal(signal.SIGUSR1)
                self.server.holder.stdout.readline()
        return self.do_GET()


def serve():
    if (flag := os.environ.get("REFUSES")) in sys.argv:
        raise ValueError(f"{flag} is not supported here.")
    command, environment = [sys.executable, __file__, "hold"], dict(os.environ)
    if environment.get("ESCAPE"):
        # Unmarked and orphaned, it is as far out of the owner's reach as memory that the driver has leaked.
        command = ["sh", "-c", '"$@" &', "sh", *command]
        del environment["SLOTBOOK_ENGINE_MARK"]
    child = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, start_new_session=True)
    Path(os.environ["HOLDER_PID"]).write_bytes(child.stdout.readline())
    if os.environ.get("NEVER_READY"):
        signal.pause()
    server = socketserver.UnixStreamServer(sys.argv[sys.argv.index("--uds") + 1], Routes)
    server.holder = child
    server.serve_forever()


if __name__ == "__main__":
    hold() if sys.argv[1] == "hold" else serve()
