"""Runs other people's programs where they can reach one server, and nothing else.

Agents look for updates, report their use, and run whatever command a model gives them. So each script gets a home and
a working folder of its own, and a network namespace whose only interface is loopback.
"""

import os
import select
import socket
import subprocess
import sys
import threading
from contextlib import suppress

from tests.support.waiting import PATIENCE_S

_CALLS_OUT_OFF = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "DISABLE_AUTOUPDATER": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}
_CODEX_CALLS_OUT_OFF = """check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
"""
# With a namespace of process ids too, whatever a script has started ends with it.
_UNSHARE = ("unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child")
_LISTEN_THEN_RUN = """
import fcntl, os, socket, struct, sys
channel, port, *command = sys.argv[1:]
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
with socket.socket(fileno=int(channel)) as outside, socket.create_server(("127.0.0.1", int(port))) as listener:
    socket.send_fds(outside, [b"."], [listener.fileno()])
os.execvp(command[0], command)
"""
"""A socket stays in the namespace where it was made, so the test's process can accept the script's connections."""


class IsolatedShell:
    """A tenant's terminal, set up as the tenant's guide says. The server has the same address inside as outside."""

    def __init__(self, folder, server, key, path=()):
        self.home, self.work, self.port = folder / "home", folder / "work", server.port
        self.sent, self.received = [], []
        """The bytes of each connection to the server, and those of the answers."""
        for made in (self.home / ".codex", self.work, folder / "tmp"):
            made.mkdir(parents=True)
        (self.home / ".codex/config.toml").write_text(_CODEX_CALLS_OUT_OFF)
        self.env = _CALLS_OUT_OFF | {
            "HOME": str(self.home),
            "TMPDIR": str(folder / "tmp"),
            "PATH": os.pathsep.join([*map(str, path), os.environ["PATH"]]),
            "LANG": "C.UTF-8",
            "SLOTBOOK_URL": server.url,
            "SLOTBOOK_KEY": key,
            "OPENAI_BASE_URL": f"{server.url}/v1",
            "OPENAI_API_KEY": key,
        }

    def run(self, script, patience_s=3 * PATIENCE_S):
        """Runs a bash script that must succeed, and returns its standard output."""
        outside, inside = socket.socketpair()
        launcher = (sys.executable, "-Sc", _LISTEN_THEN_RUN, str(inside.fileno()), str(self.port))
        with outside:
            accepting = threading.Thread(target=self._accept, args=(outside,))
            accepting.start()
            try:
                done = subprocess.run(
                    [*_UNSHARE, *launcher, "bash", "-e", "-o", "pipefail", "-c", script],
                    cwd=self.work,
                    env=self.env,
                    pass_fds=[inside.fileno()],
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    text=True,
                    timeout=patience_s,
                )
            finally:
                inside.close()
                accepting.join()
        print(done.stdout, done.stderr)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def _accept(self, channel):
        """Passes the script's connections on to the server, until the channel's other end is closed."""
        for descriptor in socket.recv_fds(channel, 1, 1)[1]:
            with socket.socket(fileno=descriptor) as listener:
                while channel not in select.select([listener, channel], [], [])[0]:
                    threading.Thread(target=self._forward, args=(listener.accept()[0],), daemon=True).start()

    def _forward(self, client):
        with client, socket.create_connection(("127.0.0.1", self.port)) as server, suppress(ConnectionError):
            self.sent.append(sent := bytearray())
            self.received.append(received := bytearray())
            ends = {client: (server, sent), server: (client, received)}
            while True:
                for source in select.select(list(ends), [], [])[0]:
                    if not (data := source.recv(1 << 16)):
                        return
                    target, copy = ends[source]
                    copy.extend(data)
                    target.sendall(data)
