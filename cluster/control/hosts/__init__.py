"""Hosts are machines that join by dialling out. This feature keeps their tokens and terms, and speaks for them.

Beside the usual parts, `tunnels.py` carries their reports to the driver and its calls to them, and `reports.py` decides
how much of a report to believe.
"""
