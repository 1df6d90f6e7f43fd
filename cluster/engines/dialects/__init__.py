"""The variants of OpenAI's HTTP API that replicas speak, with one adapter for each.

Start with `adapter.py`, which lists what can differ between them. To add a dialect, write its adapter beside
`vllm.py`, add it to `registry.py`, and add its name to `Dialect` in `cluster.config.engines`.
"""
