"""Ports that are handed to other processes."""

import socket

import pytest

from cluster.common.errors import SlotbookError
from cluster.common.ports import PortClaims
from tests.support.local_http import free_port


def test_a_childs_port_is_given_out_once_and_the_child_can_still_claim_it():
    port = free_port()
    with PortClaims() as claims:
        with pytest.raises(SlotbookError, match=f"No port from {port} to {port} is free"):
            claims.for_child(range(port, port + 1))
        assert claims.claim("127.0.0.1", port)


def test_a_port_that_another_program_listens_on_is_passed_over():
    with socket.create_server(("127.0.0.1", 0)) as other, PortClaims() as claims:
        port = other.getsockname()[1]
        assert claims.for_child(range(port, port - 100, -1)) != port
