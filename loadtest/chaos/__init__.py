"""Seeded faults under load, on real Ray nodes in network namespaces. `python -m loadtest.chaos --help`"""
