"""Errors, units, clocks, files and processes: what every other folder uses, and nothing that knows of bookings."""
