"""The one connection between a host and the cluster, which the host dials.

`multiplexer` carries many streams over a WebSocket, and knows nothing of hosts. `messages` says what goes in those
streams. `host_end` is the host's end, and `serve_app/hosts` is the gateway's. Neither end trusts the other, so nothing
here is ever unpickled.
"""
