"""The gateway, which is Slotbook's Ray Serve application.

Start with `api/app.py`, where every request arrives, and `pipeline/run.py`, which takes one through its steps.
`deployment.py` and `read_only.py` start a gateway with and without Ray, and Serve calls `serve_hook.py` on a cluster.
"""
