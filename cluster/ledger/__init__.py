"""Tenants, keys, bookings and money, on an append-only log."""
