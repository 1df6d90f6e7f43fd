"""The limits that keep clients who send no request from using up the endpoint's connections.

`ray_internals` passes them to Serve's HAProxy, and `serve_app.serve_hook` applies them wherever Serve runs uvicorn.
"""

HEADERS_WITHIN_S = 10
"""A connection is closed unless a request's headers are whole this long after it opens, or after their first byte."""
IDLE_WITHIN_S = 90
"""A connection is closed after this long between requests. Load balancers commonly keep theirs for 60 s."""
OPEN_FILES = 65_536
"""A proxy is given this many file descriptors, or the hard limit of `ulimit -n` if that is lower."""
