"""The control features build on these modules. Start with `service.py`, which lists what a service may use.

`accounts.py` and `sums.py` have the tables that several features write: tenants' money, and the sums behind reports.
"""
