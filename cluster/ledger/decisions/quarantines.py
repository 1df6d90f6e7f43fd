"""Records quarantines as the devices' owners report them, so that the audit trail has them."""

from collections.abc import Iterator

from cluster.ledger.records import Event, QuarantineBegun, QuarantineEnded
from cluster.ledger.state import LedgerState
from cluster.protocol.reconcile import ActualState


def record(books: LedgerState, observed: ActualState) -> Iterator[Event]:
    """A quarantine ends only when its device is seen ready, since one that is lost or silent may still be in it."""
    for status in observed.devices:
        device = status.device.id
        if status.state == "restart_required" and device not in books.quarantines:
            yield QuarantineBegun(device=device, cause=status.cause)
        elif status.state == "ready" and device in books.quarantines:
            yield QuarantineEnded(device=device)
