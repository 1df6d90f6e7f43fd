"""The flood benchmark: one tenant needs a steady speed while another floods the same engine with long prompts.

Start with `__main__.py`. `curves` defines the engines, `trial` runs one flood, and `targets` runs it on each server.
"""
