"""The ledger is an append-only log, the state that the log adds up to, and a SQLite projection of both.

It knows nothing of tenants or bookings. The features in `cluster.control` hand it a `Schema`, which names their events
and tables and says how each event applies.

Start with `writer.py`, which shows how a change becomes durable, and `reader.py`, which shows how a start finds its
state again. `compaction.py` keeps the log small, and `migrations.py` reads every old form of stored data.
"""
