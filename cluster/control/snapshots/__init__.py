"""This package builds the routes in a snapshot, pushes snapshots to the gateways, and leases them tenants' money.

Start with `publisher.py`.
"""
