"""OpenAI's /v1/responses, served as a chat completion: the request is translated one way and the answer the other.

Start with `routes.py`. `request.py` reads a request: `history.py` fetches what it refers to, and `translation.py`
translates it, with `messages.py` and `tools.py`. `output.py` builds the Response from chunks, with `items.py`.
`replies.py` sends it to a client that waits, and `background.py` runs it for one that does not. `store.py` has the
stored files, and `retention.py`, with `inventory.py`, their limits. `compaction.py` summarises a conversation.
"""
