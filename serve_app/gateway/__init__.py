"""One gateway's state, and the loops that keep it in step with the ledger.

Start with `gateway.py`, which builds the gateway's parts and is what the API and the pipeline are given.
`ledger_link.py` has the two loops that talk to the ledger, `journal.py` keeps usage on disk until the ledger has it,
and `supervisor.py` keeps the gateway's loops running.
"""
