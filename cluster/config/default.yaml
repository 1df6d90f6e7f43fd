# What `slotbook up` serves when it is given no --config.
prices: {gpu_hour: "2.00"}
models:
  - name: smol
    source: HuggingFaceTB/SmolLM2-135M-Instruct
    context: 2048
    slots: 4
    prices: {input_mtok: "0.10", output_mtok: "0.20", seat_tok_s_hour: "0.01"}
