"""The gateway's end of hosts' tunnels.

`endpoint` admits a tunnel, `control` passes reports and calls between it and the ledger, and `routing/host_engines.py`
sends requests through it.
"""
