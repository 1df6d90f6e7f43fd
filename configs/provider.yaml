# A server that someone else runs, behind Slotbook's keys, slots and metering.
#   TEAM_API_KEY=... slotbook up --config configs/provider.yaml

models:
  - name: team/big          # what tenants call it
    context: 8192
    providers:
      - url: http://127.0.0.1:9000/v1
        served_name: big    # what the provider calls it
        slots: 32           # Slotbook never sends it more at once
        dialect: vllm       # or llamacpp, or openai for any other server
        api_key_env: TEAM_API_KEY   # the variable that holds its key; leave out if it needs none
    prices: {input_mtok: "0.50", output_mtok: "1.50"}
