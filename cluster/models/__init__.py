"""Finds, downloads, verifies, converts and evicts the files of models.

Start with `actor`, each node's ModelCache. It asks `prepare` what a device's engine needs, and `store` provides that
from the `hub` or a local path. `cache_disk` decides what is evicted.
"""
