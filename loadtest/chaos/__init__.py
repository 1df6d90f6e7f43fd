"""The chaos run: seeded faults under load, on real Ray nodes in network namespaces.

Start with `trial.py`, which injects the `faults` of a `plan` into the `deployment` while `load` runs. The clients
record what they were told in a `history`, which `checks` compares with the ledger's log.
"""
