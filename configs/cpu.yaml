# This serves a small model on a machine with no GPU, as `slotbook up` does with no --config.
#   slotbook up --config configs/cpu.yaml

prices:
  gpu_hour: "2.00"          # This is the price of an hour of a whole device, which here is the CPU.

models:
  - name: smol              # Clients send this name as `model`.
    # Llama-family safetensors are converted for llama.cpp once. A GGUF file is served as it is:
    #   source: owner/repository/file.gguf
    #   source: ./models/file.gguf
    source: HuggingFaceTB/SmolLM2-135M-Instruct
    context: 2048           # Each slot holds this many tokens. Left out, it is the model's own, which a CPU profiles slowly.
    slots: 4                # This many requests run at once, and more wait in the queue.
    prices:                 # Spot requests pay these. Tokens under a booking cost nothing more.
      input_mtok: "0.10"
      output_mtok: "0.20"
      seat_tok_s_hour: "0.01"

  # To serve /v1/embeddings and /v1/rerank too:
  # - name: minilm
  #   source: Xenova/all-MiniLM-L6-v2
  #   task: embed
  #   context: 256          # Longer input is cut. This export lacks the file that gives the model's own length.
  #   min_replicas: 0       # The first request loads it, and it stops when idle.
  # - name: reranker
  #   source: cross-encoder/ms-marco-MiniLM-L6-v2
  #   task: rerank
  #   min_replicas: 0
