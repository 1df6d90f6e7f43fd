"""Each route under /api/v1 checks its input and its caller, and calls a service of `cluster.control`.

A new feature's routes go in the module that fits, or in a new one whose router `fastapi_app.py` includes.
`dependencies.py` has what they share.
"""
