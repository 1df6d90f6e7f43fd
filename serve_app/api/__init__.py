"""The gateway's HTTP interface: one folder for each protocol that runs models, the control API, and signing in.

Start with `app.py`, which every request passes through. To add a protocol, make a folder with a subclass of
`ApiProtocol` (`protocol.py`), and add that to the list in `registry.py`.
"""
