"""Cohere's rerank. `routes.py` serves and describes it."""
