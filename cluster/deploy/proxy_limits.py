"""How long the endpoint waits for a client that sends no request, and how Serve's proxies are told so."""

from collections.abc import Mapping

HEADERS_WITHIN_S = 10
"""A connection is closed unless a request's headers are whole this long after it opens, or after their first byte."""
IDLE_WITHIN_S = 90
"""A connection is closed after this long between requests. Load balancers commonly keep theirs for 60 s."""
OPEN_FILES = 65_536
"""A proxy is given this many file descriptors, or the hard limit of `ulimit -n` if that is lower."""

HOOK = "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH"
PROXY_HOOK = "serve_app.serve_hook:limit_connections"

_BALANCE = "RAY_SERVE_HAPROXY_BALANCE_ALGORITHM"
_MAXCONN = "RAY_SERVE_HAPROXY_MAXCONN"


def haproxy_environment(given: Mapping[str, str]) -> dict[str, str]:
    """Returns the settings for Serve's HAProxy. The operator's own, in `given`, are kept."""
    # Ray has no setting for these lines. Its template ends `defaults` with the algorithm, so they follow that.
    lines = [
        given.get(_BALANCE, "leastconn"),
        f"    timeout http-request {HEADERS_WITHIN_S}s",
        # A browser that opened a connection ahead of time would take a 408 on it for the answer to its next request.
        "    option http-ignore-probes",
        "global",
        f"    fd-hard-limit {OPEN_FILES}",
    ]
    # With 0, HAProxy takes as many connections as it has descriptors for. With Ray's 4096 it needs over 8,000 to start.
    return {_BALANCE: "\n".join(lines), _MAXCONN: given.get(_MAXCONN, "0")}
