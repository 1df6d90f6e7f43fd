"""Making, changing and ending bookings."""
