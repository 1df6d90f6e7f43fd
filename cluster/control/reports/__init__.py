"""Reports show bookings' statements, usage, earnings and accounts. They store nothing. Start with `service.py`."""
