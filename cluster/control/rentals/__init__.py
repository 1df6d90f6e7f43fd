"""Slotbook rents a machine when a booking or a queue needs GPUs that the cluster lacks, and ends it when it is idle.

A rented machine is an ordinary host. `needs.py` says what GPUs are wanted for, `decisions.py` when a rental begins and
ends, and `renter.py` calls the launcher once those decisions are durable.
"""
