"""Slotbook's own engine for embeddings, which runs an ONNX model on a CPU.

`__main__` serves /v1/embeddings, `batcher` groups the inputs of concurrent requests, and `encoder` runs the model.
"""
