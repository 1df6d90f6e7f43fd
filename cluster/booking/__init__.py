"""Decides whether a booking can be sold, on which devices, and at what price. Everything here is pure.

`cluster.control.bookings` makes a sale from these parts, in this order:

1. `offers` lists the types of device that can serve the model, each with its price, the time of its changeover and
   its capacity for seats. `bookable_devices` finds those devices in the cluster's actual state.
   `bare_offers` does the same for GPUs with no model, and `host_rules` says what untrusted hosts may serve.
2. `recurrence` turns a repeating booking into a list of start times.
3. `draft` says whether a window may stand beside what is booked on some devices, and is the only place that says yes.
   It finds nearby bookings in the `calendar`, and asks `seats` whether seats fit on one replica together.
4. `placement` chooses among the free devices. If none is free, it tries to move bookings that have not begun.
5. If that fails too, `availability` finds the earliest time at which the booking would fit.

Once a booking is sold, `preemption` says when spot requests must make way for it, `pricing` says what it has cost so
far, and `usage` counts it toward its tenant's budgets and limits.
"""
