"""Benchmarks. Each compares within one run, on loopback, and is bounded in count."""
