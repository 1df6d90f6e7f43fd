"""Hosts' earnings and payouts. `control/host_accounts.py` adds up what their devices are paid, and is where to start."""
