"""One gateway's state, and the loops that keep it in step with the ledger."""
