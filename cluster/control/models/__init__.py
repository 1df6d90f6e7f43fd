"""The ledger keeps the models on offer, and what has been measured of them. Start with `catalog.py`."""
