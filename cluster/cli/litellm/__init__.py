"""`slotbook import` reads LiteLLM's files. Start with `command.py`."""
