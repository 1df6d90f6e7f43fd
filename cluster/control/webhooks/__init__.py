"""Tells the addresses that the operator has set what happens to bookings, devices and balances."""
