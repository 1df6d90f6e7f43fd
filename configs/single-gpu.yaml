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
    # Its context, slots and parsers follow from the model and the GPU. To see them, run:
    #   slotbook model plan Qwen/Qwen3-8B-AWQ --gpu-memory 24GiB
    prices: {input_mtok: "0.05", output_mtok: "0.20", seat_tok_s_hour: "0.005"}
