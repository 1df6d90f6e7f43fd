"""Runs the real scheduler and the simulator's core on a fake clock, for the scheduler's tests and for benchmarks.

`engine` steps the simulator by a `clock`, `profile` measures it, and `gateway` does for a pool what the dispatcher and
the pipeline do. The gateway's own work takes no time here.
"""
