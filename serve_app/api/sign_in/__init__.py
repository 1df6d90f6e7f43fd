"""Signing in from a browser, with a key or by OpenID Connect."""
