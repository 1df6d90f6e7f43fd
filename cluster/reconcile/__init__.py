"""Desired state against observed state: a pure plan, and the loop that applies it."""
