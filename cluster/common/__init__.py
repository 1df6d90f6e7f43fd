"""Plumbing that every other folder uses, and that knows nothing of models or bookings.

Start with `errors`, which lists the ways in which a request can be refused, and `paths`, which shows what is kept on
disk. The other modules each stand alone.
"""
