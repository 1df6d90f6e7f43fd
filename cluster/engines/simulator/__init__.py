"""An engine without a model, which speaks vLLM's dialect, batches continuously and generates deterministic text.

Start with `server`. It plans each response with `answers`, takes its words from `text`, and times them with `batch`.
"""
