"""The stalls benchmark: how long one tenant's largest requests and answers hold up another tenant's stream.

Start with `__main__.py`. `cases` has the requests, and `provider` gives the answers.
"""
