"""Puts Slotbook on Ray. Apart from the gateway's entry module, no other code imports Ray.

There are two ways to run. `slotbook up` starts its own Ray head (`ray_head`) and drives it (`driver`). `slotbook
deploy` is a job on an existing cluster (`deployed`), whose `node_manager` keeps one `node_agent` for each of Ray's
nodes. Both go through `actors` for every actor call and through `serving` for the gateways. Whatever is not Ray's
public API is in `ray_internals`.
"""
