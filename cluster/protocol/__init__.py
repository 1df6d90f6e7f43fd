"""Defines the values that the ledger, the gateways, the runtime owners and the driver send each other.

They are all immutable and pure. There are three conversations. The ledger pushes a `snapshot` to every gateway, and
each gateway sends a `heartbeat` back. The ledger gives the driver a target state (`reconcile`), and the driver reports
the `actual_state`. The driver asks runtime owners for `engines` and model caches for `models`. The other modules hold
what these messages carry, such as a `booking` or one of the `callers`.

The classes in `records` and `booking` are also stored, so their fields must keep their names and meanings.
"""
