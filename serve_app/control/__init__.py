"""The /api/v1 routes: tenants, keys, bookings, usage and devices."""
