# This serves a 4-bit 8B model with vLLM on one 24 GiB GPU.
#   slotbook up --config configs/single-gpu.yaml

prices:
  gpu_hour:                 # An entry applies to the GPUs whose names contain its words.
    RTX 4090: "0.60"
    L4: "0.80"
    default: "1.00"

models:
  - name: qwen3-8b
    source: Qwen/Qwen3-8B-AWQ   # It is already quantised, and vLLM reads the method from the repository.
    context: 16384
    slots: 32               # vLLM pages one KV pool, which Slotbook sizes to the memory left.
    kv_cache_dtype: fp8     # This fits twice the tokens in the same pool.
    reasoning_parser: qwen3
    tool_parser: hermes
    engine_args:            # These are passed to `vllm serve`.
      enable-prefix-caching: true
    prices: {input_mtok: "0.05", output_mtok: "0.20", seat_tok_s_hour: "0.005"}
