"""Pure decisions about what a caller may use: `rate_limiter.py` for a key's rates, and `lease_pool.py` for money."""
