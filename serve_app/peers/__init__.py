"""What the gateways of a cluster ask of each other.

`messages.py` describes the protocol, which `client.py` and `server.py` carry over a `channel.py`. There are three uses:

- Slots on a replica that another gateway holds. `remote_lease.py` asks for them, and `handler.py` grants them.
- A key's rate limits, which one gateway counts for all. Both sides are in `rate_limiter.py`.
- Single calls to the methods in `Gateway.peer_methods`, such as those that read metrics or background runs.
"""
