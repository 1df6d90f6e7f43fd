"""Hosts' earnings and payouts. `control/host_accounts.py` adds up what their devices are paid. Start there."""
