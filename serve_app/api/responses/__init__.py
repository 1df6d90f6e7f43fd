"""/v1/responses, served as a chat completion: the request is translated one way and the answer the other."""
