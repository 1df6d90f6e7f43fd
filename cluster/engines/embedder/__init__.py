"""The ONNX embedder: an engine that serves /v1/embeddings on a CPU."""
