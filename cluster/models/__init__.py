"""Model files: where they come from, what they are, and the cache that holds them."""
