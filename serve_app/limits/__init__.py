"""Rate limits and leases on money, as pure decisions."""
