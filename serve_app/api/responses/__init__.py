"""OpenAI's /v1/responses, served as a chat completion: the request is translated one way and the answer the other.

Start with `routes.py`. `translation.py` translates a request, with `messages.py`. `output.py` builds the Response from
chunks, with `items.py`. A run that no client waits for is in `background.py`, and stored by `store.py`.
"""
