"""Runs batches. `runner.py` gives each its turn, and `results.py` says why a request is answered and billed once."""
