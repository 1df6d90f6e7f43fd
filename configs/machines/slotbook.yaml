# /etc/slotbook/slotbook.yaml, on the head. To apply a change: systemctl restart slotbook-driver

ledger:
  url: s3://your-bucket/slotbook   # For a store other than Amazon's, add its endpoint.

prices:
  gpu_hour: "1.00"

models:
  - name: qwen3-8b
    source: Qwen/Qwen3-8B-AWQ
    context: 16384
    slots: 32
    max_replicas: 4
    reasoning_parser: qwen3
    tool_parser: hermes
    prices: {input_mtok: "0.05", output_mtok: "0.20", seat_tok_s_hour: "0.005"}
