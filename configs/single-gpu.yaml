# One 24 GiB GPU with a 4-bit 8B model on vLLM.
#   slotbook up --config configs/single-gpu.yaml

prices:
  gpu_hour:                 # by GPU type: an entry applies if the GPU's name has its words
    RTX 4090: "0.60"
    L4: "0.80"
    default: "1.00"

models:
  - name: qwen3-8b
    source: Qwen/Qwen3-8B-AWQ   # already quantised; vLLM reads the method from the repository
    context: 16384
    slots: 32               # vLLM pages one KV pool, which Slotbook sizes to the memory left
    kv_cache_dtype: fp8     # twice the tokens in the same pool
    reasoning_parser: qwen3
    tool_parser: hermes
    engine_args:            # anything else that `vllm serve` takes
      max-num-batched-tokens: 4096
      enable-prefix-caching: true
    prices: {input_mtok: "0.05", output_mtok: "0.20", seat_tok_s_hour: "0.005"}
