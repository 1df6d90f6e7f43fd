"""What one of Serve's proxies tells a client when no gateway has answered.

Left alone they answer in plain text, with 404 while they start and 500 when a gateway dies. OpenAI's clients do not
retry a 404, and no client can tell that 500 from a bug.
"""

import json

API_PATHS = ("/v1/", "/v2/", "/api/v1/")
"""Other paths that a proxy does not know may be meant for the operator's other applications."""
SERVES_STATUSES = (404, 500, 503)
"""An answer in plain text with one of these statuses is Serve's, since a gateway's errors are JSON."""

RETRY_AFTER_S = 1
_MESSAGE = "No gateway answered, as happens while one starts or is replaced. Try again shortly."
NO_GATEWAY = json.dumps({"error": {"message": _MESSAGE, "type": "server_error", "param": None, "code": "no_gateway"}})
"""This is the body of the 503."""
