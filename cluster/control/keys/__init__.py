"""A key authenticates a caller, and carries its limits. Start with `records.py`.

A tenant's key may make further keys, and is then their parent. The stored field for the parent is `maker`.
"""
