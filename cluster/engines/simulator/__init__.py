"""An engine without a model: vLLM's dialect, continuous batching and deterministic text."""
