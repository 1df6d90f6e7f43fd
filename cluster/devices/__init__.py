"""The devices that engines run on, and which models fit on them.

`node` finds and reads this node's devices, through `nvidia` for real GPUs and `simulated` for pretended ones. The other
modules are pure: `fit` sizes an engine by the estimates in `paged` and `per_slot`, and `placement_map` finds the
devices that have that much free.
"""
