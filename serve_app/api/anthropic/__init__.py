"""Anthropic's /v1/messages, served as a chat completion: the request is translated one way and the answer the other.

Start with `routes.py`. `translation.py` translates a request, with `conversation.py`. `output.py` builds the Message
from chunks, and `errors.py` puts a refusal in Anthropic's terms.
"""
