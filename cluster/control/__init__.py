"""Every module or folder here is one control feature, except for these three:

- `registry.py` lists the features;
- `common/` is what features build on, such as the tenants' accounts and the base class of services;
- `plane/` runs them. It has the Ledger actor, which commits their changes and tells the gateways.

A feature has up to four parts, which are sections of its module or, if it is large, modules of its folder:

- its *records*: events, tables, and a `FEATURE` that says how each event applies and what the audit log says of it;
- its *decisions*: pure functions that take the ledger state and a time, and yield events or raise a refusal;
- its *views*: the models that the API returns;
- its *service*: a class whose async methods commit decisions and return views.

`tenants.py` is a good example. To add a feature, write its module, register it in `registry.py`, and give it routes in
`serve_app/api/control/`.
"""
