"""OpenAI's /v1/files and /v1/batches. `routes.py` serves them, and `store.py` says where their contents are kept."""
