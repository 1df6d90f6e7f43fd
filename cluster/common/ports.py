"""Claims ports, so that two Slotbooks that start at the same moment do not choose the same one."""

import socket
import sys
from contextlib import ExitStack, suppress

from cluster.common.errors import SlotbookError

_LOOPBACK = "127.0.0.1"


class PortClaims(ExitStack):
    """Holds each claim until it exits, or until this process dies.

    Finding a port free is not enough, since Ray listens on it only seconds later.
    """

    def claim(self, host: str, port: int) -> bool:
        """Returns False if the port is already claimed. Only Linux has the sockets that serve as claims."""
        address = _LOOPBACK if host in ("0.0.0.0", "::") else host
        claim = self.enter_context(socket.socket(socket.AF_UNIX))
        try:
            if sys.platform == "linux":
                claim.bind(f"\0slotbook-port-{address}-{port}")  # Like a port, it belongs to the network namespace.
        except OSError:
            return False
        return True

    def first_free(self, candidates: range, *, endpoint: int) -> int:
        """Claims a free port for Ray, other than `endpoint`, on which the gateway will listen.

        The system must not pick the port, since it would soon hand the same one to a worker.
        """
        for port in (port for port in candidates if port != endpoint):
            with suppress(OSError), socket.create_server((_LOOPBACK, port)):
                if self.claim(_LOOPBACK, port):
                    return port
        raise SlotbookError(f"Ray needs a free port from {candidates[0]} to {candidates[-1]}. Free one of them.")
