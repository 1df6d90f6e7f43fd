"""Slotbook on an existing Ray cluster: which nodes and GPUs it takes, and what it needs of them."""
