"""Bookings as pure decisions: the calendar, the lifecycle and prices."""
