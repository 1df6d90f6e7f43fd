"""The limits that keep clients who send no request from using up the endpoint's connections.

`serve_app.api.connections` applies them wherever uvicorn runs, and `ray_internals` passes them to Serve's HAProxy.
"""

HEADERS_WITHIN_S = 10
"""A connection is closed unless a request's headers are whole this long after it opens, or after their first byte."""
IDLE_WITHIN_S = 90
"""A connection is closed after this long between requests. Load balancers commonly keep theirs for 60 s."""
UNREAD_WITHIN_S = 3600
"""The system drops a connection whose client has taken nothing of what was sent to it for this long."""
MOST_HEADER_BYTES = 64 * 1024
CONNECTIONS_PER_FILE = 0.4
"""Clients get this share of the file descriptors, which leaves as many for their replicas, and some for the rest."""
OPEN_FILES = 65_536
"""A gateway or proxy is given this many file descriptors, or the hard limit of `ulimit -n` if that is lower."""
