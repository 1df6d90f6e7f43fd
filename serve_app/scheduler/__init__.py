"""The scheduler decides whose turn it is, which replica a request gets, and who is preempted.

It is pure: every call takes the time as an argument, and `routing.dispatcher` does the waiting and waking. Start with
`request.py` and `pool.py`. A pool keeps its waiting requests in `queues.py` and `booked_queues.py` and its running ones
in `replica_state.py`, and asks `admission.py` where a request may start. The rest matter only in special cases:

- `affinity.py` picks one of several replicas, by their work and by what `prefix_cache.py` predicts them to have cached.
- `seat_guard.py` decides when a prompt may start beside seats. It asks `latency_estimator.py`, which corrects the step
  model by live streams. `seat_terms.py` says what is within a seat's terms, and what is a miss.
- `idle_bookings.py` tells which bookings are idle, so that spot work may borrow their capacity.
- `batch_queue.py` gives the tier `batch` the room that `batch_room.py` finds nobody else to want, and takes it back.
- `node_directory.py` picks a node when the cluster has several.

All of its constants are in `constants.py`.
"""
