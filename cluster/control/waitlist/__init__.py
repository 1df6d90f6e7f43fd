"""A request for a booking that has no room waits here, and is sold through the ordinary sale once it has.

- `service.py` adds, lists and withdraws entries, and `records.py` stores them;
- `decisions.py` says whether one entry can be booked now, and when it lapses;
- `seller.py` tries the entries in order of arrival whenever room may have appeared.
"""
