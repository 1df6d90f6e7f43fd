# This serves a 70B model across four 80 GiB GPUs of one node, with tool calling.
# The repository is gated: accept its terms on the hub, and set HF_TOKEN.
#   slotbook up --config configs/four-gpus.yaml

prices:
  gpu_hour: {H100: "3.00", A100: "1.80"}   # The price is per GPU, and a booking of this model takes four.

capacity:
  shortest_booking: 15m
  longest_booking: 12h
  slowest_seat: 10          # This is in tokens per second.
  gpu_hours_per_week: 160   # Each tenant may book this many.
  cancel_notice: 2h
  cancel_fee_percent: 50

gateway:
  queue_size: 1024
  drain_timeout: 2m         # Running requests get this long when Slotbook stops or a booking takes the GPUs.

models:
  - name: meta-llama/Llama-3.3-70B-Instruct
    source: meta-llama/Llama-3.3-70B-Instruct
    gpus: 4                 # It takes all four, with tensor parallelism unless engine_args say otherwise.
    start_timeout: 30m      # 140 GB takes a while to load.
    prefill_per_step: 1024  # With speculative decoding there is no default, since a step must hold the drafts too.
    engine_args:
      # A table is passed as JSON.
      speculative-config: {method: ngram, num_speculative_tokens: 4, prompt_lookup_max: 4}
    engine_env:
      VLLM_LOGGING_LEVEL: WARNING
    prices: {input_mtok: "0.60", output_mtok: "0.80", seat_tok_s_hour: "0.02"}
