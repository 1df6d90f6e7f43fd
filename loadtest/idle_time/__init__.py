"""Measures the tier `batch`: how well it fills an idle engine, and what it costs other tenants.

`beside` runs on a fake clock, and `over_http` runs a real server in real time. The week is `tests.simulation.week`.
"""
