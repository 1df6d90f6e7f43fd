"""Slotbook's own engine for embeddings and reranking, which runs an ONNX model on a CPU.

`__main__` serves /v1/embeddings or /v1/rerank, `tokenizer` reads and cuts the texts, `batcher` groups the inputs of
concurrent requests, and `encoder` runs the model.
"""
