"""What `slotbook join` runs on a host: a node's owners and cache, in one process and without Ray.

Start with `agent`, which stands between them and the cluster. It refuses what `cluster.protocol.host_policy` and
`requests` do not allow, and frees devices when `withdrawal` says so. `dialling` keeps the tunnel open. The owner's
commands reach it through the files of `folder`.
"""
