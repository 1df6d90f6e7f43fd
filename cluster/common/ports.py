"""Claims ports, so that two Slotbooks that start at the same moment do not choose the same one."""

import socket
import sys
from collections.abc import Iterable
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
        claim = socket.socket(socket.AF_UNIX)
        try:
            if sys.platform == "linux":
                claim.bind(f"\0slotbook-port-{address}-{port}")  # Like a port, it belongs to the network namespace.
        except OSError:
            claim.close()
            return False
        self.enter_context(claim)
        return True

    def first_free(self, candidates: range, *, endpoint: int) -> int:
        """Claims a free port for Ray, other than `endpoint`, on which the gateway will listen."""
        if port := self._first_free((port for port in candidates if port != endpoint), _LOOPBACK):
            return port
        raise SlotbookError(f"Ray needs a free port from {candidates[0]} to {candidates[-1]}. Free one of them.")

    def for_child(self, candidates: range) -> int:
        """Returns a free port for another process. The claim has a name of its own, so that one can still claim it."""
        if port := self._first_free(candidates, "child"):
            return port
        raise SlotbookError(f"No port from {candidates[0]} to {candidates[-1]} is free. Free one of them.")

    def _first_free(self, candidates: Iterable[int], host: str) -> int | None:
        """The system must not pick the port, since it would soon hand the same one to a worker or a connection."""
        for port in candidates:
            with suppress(OSError), socket.create_server((_LOOPBACK, port)):
                if self.claim(host, port):
                    return port
        return None
