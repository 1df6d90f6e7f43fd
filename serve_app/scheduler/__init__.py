"""The scheduler decides whose turn it is, which replica a request gets, and who is preempted.

It is pure: every call takes the time as an argument, and `routing.dispatcher` does the waiting and waking. Start with
`request.py` and `pool.py`. A pool keeps its waiting requests in `queues.py` and its running ones in `replica_state.py`,
and asks `admission.py` where a request may start. The remaining modules matter only in special cases:

- `seat_guard.py`, `latency_estimator.py` and `seat_terms.py` keep a seat's promised speed beside spot work.
- `idle_bookings.py` tells which bookings are idle, so that spot work may borrow their capacity.
- `node_directory.py` picks a node when the cluster has several.
"""
