"""Hosts' earnings and payouts. `common/host_accounts.py` adds up what their devices are paid, and is where to start."""
