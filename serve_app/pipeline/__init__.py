"""The /v1 routes: check a request, relay it to a replica and meter the answer."""
