"""Each tenant gets an invoice for each month. Start with `drafts.py`, which works out those of the open months.

Closing a month writes its invoices into the log, whole and rounded, so that nothing can change them afterwards.
"""
