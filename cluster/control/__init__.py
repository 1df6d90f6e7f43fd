"""This package holds the control features, and the Ledger actor that serves them.

Each feature is one module, or one folder if it is large, and has up to four parts:

- its *records*: events, tables, and a `FEATURE` that says how each event applies and what the audit log says of it;
- its *decisions*: pure functions that take the ledger state and a time, and yield events or raise a refusal;
- its *views*: the models that the API returns;
- its *service*: a class whose async methods commit decisions and return views.

`feeds.py` is a short example. To add a feature, write its module, register it in `registry.py`, and give it routes in
`serve_app/api/control/`.

`actor.py` is what gateways and the driver call. `control_plane.py` commits changes and publishes snapshots, and
`timekeeper.py` makes the changes that nobody asks for. `common/` has what all features share.
"""
