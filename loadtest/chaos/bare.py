"""Checks that a GPU can still be lent bare after the faults, and that it then goes back to serving.

During the faults the booker's bare bookings are all for later, since the one free GPU is needed for moves.
"""

from functools import partial

from loadtest.chaos.client import BOOKER, CallFailed
from loadtest.chaos.deployment import ChaosDeployment, Unhealthy, require


def lend_and_take_back(deployment: ChaosDeployment) -> None:
    try:
        booking = deployment.client.book(BOOKER, {"kind": "bare", "gpus": 1, "duration": "5s"})
        deployment.until(partial(_require_completed, deployment, booking))
        deployment.until(deployment.require_healthy)
    except (Unhealthy, CallFailed) as error:
        deployment.add_finding(f"A bare booking went wrong: {error}.")


def _require_completed(deployment: ChaosDeployment, booking_id: str) -> None:
    booking = deployment.client.call("GET", f"/bookings/{booking_id}")
    if booking["state"] == "active":
        devices = (device for device in deployment.client.get_list("/devices") if device["id"] in booking["devices"])
        if any(device["engines"] for device in devices if booking_id in device["bookings"]):
            deployment.add_finding(f"An engine ran on the GPU of the bare booking {booking_id}.")
    require(booking["state"] == "completed", f"it is {booking['state']}: {booking['waiting_for']}")
