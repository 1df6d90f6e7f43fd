"""Checks that a workspace outlives its owner, and that cancelling its booking then ends it."""

from functools import partial

import psutil

from cluster.common.processes import is_alive
from loadtest.chaos.client import BOOKER, CallFailed
from loadtest.chaos.deployment import ChaosDeployment, Unhealthy, require


def outlive_an_owner(deployment: ChaosDeployment) -> None:
    client = deployment.client
    path = ""

    def process() -> psutil.Process:
        printed = client.call("GET", f"{path}/log")["text"].split()
        require(len(printed) == 1, f"it has started {len(printed)} times")
        return psutil.Process(int(printed[0]))

    def require_state(state: str) -> None:
        require((found := client.call("GET", path)["state"]) == state, f"it is {found}")

    try:
        booking = client.book(BOOKER, {"kind": "bare", "gpus": 1, "duration": "10m", "workspace": {"name": "idle"}})
        path = f"/bookings/{booking}/workspace"
        deployment.until(process)
        running = process()
        (owner := running.parents()[1]).kill()
        deployment.until(lambda: require(not is_alive(owner) and process() == running, "its owner is not back"))
        deployment.until(deployment.require_healthy)
        require(is_alive(running), "it ended with its owner")
        client.cancel(booking)
        deployment.until(partial(require_state, "stopped"))
        require(not is_alive(running), "it outlived its booking")
    except (Unhealthy, CallFailed, psutil.Error) as error:
        deployment.add_finding(f"A workspace went wrong: {error}.")
