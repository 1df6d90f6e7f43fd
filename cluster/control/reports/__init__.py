"""This feature makes statements, and reports of usage, earnings and accounts. Start with `service.py`."""
