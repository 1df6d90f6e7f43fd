"""OpenAI's chat, completions, embeddings and model list. `routes.py` serves them, and `shapes.py` describes them.

This is the pipeline's own form, so nothing is translated. It is the simplest example of a protocol.
"""
