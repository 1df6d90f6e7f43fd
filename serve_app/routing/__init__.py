"""Takes a request to a replica, on this node or another.

Start with `router.py`, which picks a node and gives the pipeline a slot lease there. `dispatcher.py` makes requests
wait and wakes them, as this node's scheduler decides. `upstreams.py` has the connections to replicas, and
leaves those to providers to `providers.py`.
"""
