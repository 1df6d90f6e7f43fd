"""Slotbook's own requests to the replicas that this gateway holds.

`prober.py` finds out whether a replica answers at all. `verifier.py` checks that it gives the right model's answers,
and has `profiler.py` measure its speed. `kv_reader.py` reads how full its KV cache is, and `embedders.py`
whether a silent embedder is working. The gateway sends these, and not the RuntimeOwner, because only the gateway counts
a replica's slots and knows at once when a tenant wants them.
"""
