"""The `slotbook` command.

Start with `main.py`, which registers every command. There are two kinds. Server commands (`up`, `deploy`, `doctor`,
`ledger`) work on this machine's state directory or on a Ray cluster, and are imported only when they run.
Client commands (`bookings`, `tenants`, `models`, `capacity`, `drain`, `status`, `reports`, `top`) call the public HTTP
API through `client.py` and print through `output.py`.

A command's docstring is its help. Lines in it that begin with `$ ` are examples, which the tests parse and run.
"""
