"""Benchmarks and fault injection. Run one with `python -m loadtest.NAME`; its docstring says what it measures.

Each compares within one run, on loopback, and sends a bounded number of requests. They share `harness.py`, which starts
the processes, `load_client.py`, which sends the requests, and `scoring.py`, which judges the answers.
"""
