"""The command `top`, a live view of the cluster in the terminal.

Start with `command.py`. `poller` asks the server for a `snapshot`, with speeds from `traffic`. `panes` turns the
snapshot into rows, `screen` fits the rows into the terminal, and `keyboard` reads the keys.
"""
