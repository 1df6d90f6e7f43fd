"""The HTTP API: one folder for each protocol, and the control API."""
