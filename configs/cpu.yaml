# A machine with no GPU: the same as `slotbook up` with no --config.
#   slotbook up --config configs/cpu.yaml

prices:
  gpu_hour: "2.00"          # an hour of a whole device; here that is the CPU

models:
  - name: smol              # the `model` that clients send
    # Llama-family safetensors are converted for llama.cpp once. A GGUF file is served as it is:
    #   source: owner/repository/file.gguf
    #   source: ./models/file.gguf
    source: HuggingFaceTB/SmolLM2-135M-Instruct
    context: 2048           # tokens per slot
    slots: 4                # requests at once; more wait in the queue
    prices:                 # for spot requests; tokens under a booking cost nothing more
      input_mtok: "0.10"
      output_mtok: "0.20"
      seat_tok_s_hour: "0.01"

  # To serve /v1/embeddings too:
  # - name: minilm
  #   source: Xenova/all-MiniLM-L6-v2
  #   task: embed
  #   min_replicas: 0       # loaded by the first request, and stopped when idle
