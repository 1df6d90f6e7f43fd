"""How long one tenant's largest requests and answers hold up another's stream."""
