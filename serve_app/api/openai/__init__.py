"""OpenAI's chat, completions, embeddings and model list."""
