"""Turns LiteLLM's files into Slotbook's configuration, tenants and keys. Start with `config.py` and `keys.py`."""
