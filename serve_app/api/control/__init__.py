"""The /api/v1 routes: tenants, keys, bookings, reports and the fleet."""
