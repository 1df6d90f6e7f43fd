"""Cuts off, delays and restarts the host that serves the long booking, and checks what becomes of that booking."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from cluster.protocol.actual_state import SILENT_FOR_S
from loadtest.chaos.client import CallFailed
from loadtest.chaos.deployment import HOSTED, ChaosDeployment, require
from loadtest.chaos.hosts import ChaosHost
from loadtest.chaos.plan import Fault

_SHORT_CUT_S = (1, 10)
"""With the pause before a host dials again, the longest still ends before the host is given up."""
_SILENCE_S = (1, SILENT_FOR_S + 30)
_DELAY_S = (0.02, 0.5)
_DELAYED_FOR_S = 10
_UNNOTICED_S = 1
"""A cut may go uncredited for this long, which is a few steps of the reconciler."""


def cut_briefly(deployment: ChaosDeployment, fault: Fault) -> Callable[[], None]:
    host, engine, credited_s = _booked_host(deployment), _booked_engine(deployment), _credited_s(deployment)
    with host.relay.cut():
        time.sleep(cut_s := fault.length_s(_SHORT_CUT_S))

    def probe() -> None:
        _probe_booking(deployment)
        if _booked_engine(deployment) != engine:
            deployment.add_finding(f"A cut of {cut_s:.0f} s cost {host.name} its engine.")
        if (more_s := _credited_s(deployment) - credited_s) < cut_s - _UNNOTICED_S:
            deployment.add_finding(f"Of a cut of {cut_s:.1f} s, only {more_s:.1f} s were credited.")

    return probe


def silence(deployment: ChaosDeployment, fault: Fault) -> Callable[[], None]:
    with _booked_host(deployment).relay.silenced():
        time.sleep(fault.length_s(_SILENCE_S))
    return partial(_probe_booking, deployment)


def delay(deployment: ChaosDeployment, fault: Fault) -> Callable[[], None]:
    """A slow link is no outage, so every request must be answered."""
    with _booked_host(deployment).relay.delayed(delay_s := fault.length_s(_DELAY_S)):
        until_s = time.monotonic() + _DELAYED_FOR_S
        while time.monotonic() < until_s:
            try:
                deployment.client.chat(HOSTED, HOSTED)
            except CallFailed as failure:
                deployment.add_finding(f"With a delay of {delay_s:.2f} s each way, a request got {failure}.")
                break
    return partial(_probe_booking, deployment)


def restart(deployment: ChaosDeployment, fault: Fault) -> Callable[[], None]:
    (host := _booked_host(deployment)).kill()
    time.sleep(fault.length_s(_SHORT_CUT_S))
    host.start()
    return partial(_probe_booking, deployment)


def lose(deployment: ChaosDeployment, fault: Fault) -> Callable[[], None]:
    """Keeps a host cut off until its booking is served by the other, and then lets it come back with its engine."""
    host = _booked_host(deployment)

    def require_moved() -> None:
        require(_booked_host(deployment) is not host, f"the booking is still on {host.name}")
        _probe_booking(deployment)

    with host.relay.cut():
        deployment.until(require_moved)
    return lambda: require(deployment.client.call("GET", f"/hosts/{host.name}")["gateway"], f"{host.name} is away")


def _probe_booking(deployment: ChaosDeployment) -> None:
    deployment.require_served(HOSTED)


def _booking(deployment: ChaosDeployment, *below: str) -> Any:
    return deployment.client.call("GET", "/".join(["/bookings", deployment.long_bookings[HOSTED], *below]))


def _booked_host(deployment: ChaosDeployment) -> ChaosHost:
    (device,) = _booking(deployment)["devices"]
    return next(host for host in deployment.hosts if f"-{host.name}-" in device)


def _booked_engine(deployment: ChaosDeployment) -> tuple[str, int] | None:
    devices = _booking(deployment)["devices"]
    return next(((e["id"], e["generation"]) for e in deployment.engines(HOSTED) if e["devices"] == devices), None)


def _credited_s(deployment: ChaosDeployment) -> float:
    lines = _booking(deployment, "statement")["lines"]
    return float(sum(line["seconds"] for line in lines if line["item"] == "downtime"))


HOST_FAULTS = {
    "cut-host": cut_briefly,
    "silence-host": silence,
    "delay-host": delay,
    "restart-host": restart,
    "lose-host": lose,
}
