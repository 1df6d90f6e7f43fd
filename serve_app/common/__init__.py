"""Errors and JSON over HTTP, for every other folder of the gateway."""
