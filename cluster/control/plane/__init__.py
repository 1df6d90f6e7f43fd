"""The control plane runs the features. It has no records of its own, and no feature imports it.

Start with `actor.py`, which gateways and the driver call. From there:

- `control_plane.py` commits changes, and `timekeeper.py` makes those that nobody asks for;
- `publisher.py` hands gateways their snapshots and leases, with the routes from `routes.py` and `outages.py`;
- `deployment.py` passes the ledger from one driver to the next, and `read_only.py` follows a log without writing;
- `integrity.py` checks the invariants that span features, for `slotbook ledger verify` and `repair`.
"""
