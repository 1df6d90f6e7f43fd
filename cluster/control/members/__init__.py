"""A tenant's members are people with limits of their own, and its admins manage them. Start with `decisions.py`.

The feature stores nothing itself: `keys/records.py` keeps each member as the parent of that member's keys.
"""
