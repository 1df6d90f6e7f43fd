"""With more owners than one round polls, the driver relies on them to say when they have changed."""

import os
import signal

from cluster.reconcile.polls import QUIET_POLLS_A_ROUND
from tests.support.server import Server
from tests.support.waiting import until
from tests.system.nodes.conftest import SIM

GPUS = QUIET_POLLS_A_ROUND + 1
CONFIG = {"models": [SIM], "prices": {"gpu_hour": "3.60"}}


def test_a_booking_is_served_again_when_its_engine_dies_before_and_after_every_owner_has(tmp_path):
    with Server(tmp_path, CONFIG, "--simulate", str(GPUS)) as server:
        tenant = server.start().tenant(credit="100")
        booking = tenant.book("sim")

        def booked_pid():
            return next((one["pid"] for one in server.engines("sim") if one["devices"] == booking["devices"]), None)

        def kill_engine_and_be_served_again():
            os.kill(pid := until(booked_pid), signal.SIGKILL)
            until(lambda: booked_pid() not in (None, pid))
            until(lambda: tenant.chat("sim").headers.get("x-slotbook-tier") == "gpu")

        kill_engine_and_be_served_again()
        for owner in (owners := server.processes("ray::RuntimeOwner")):
            owner.kill()
        until(lambda: len(server.processes("ray::RuntimeOwner") - owners) == len(owners) >= GPUS)
        until(lambda: {device["state"] for device in server.devices()} == {"ready"})
        kill_engine_and_be_served_again()
        assert tenant.cancel(booking)["state"] == "cancelled"
