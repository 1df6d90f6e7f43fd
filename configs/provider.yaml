# This puts a server that someone else runs behind Slotbook's keys, slots and metering.
#   TEAM_API_KEY=... slotbook up --config configs/provider.yaml

models:
  - name: team/big          # Tenants use this name.
    providers:
      - url: http://127.0.0.1:9000/v1
        served_name: big    # The provider knows the model by this name.
        slots: 32           # Slotbook never sends it more requests at once.
        dialect: vllm       # The others are llamacpp, and openai for any other server.
        api_key_env: TEAM_API_KEY   # This variable holds its key. Leave it out if it needs none.
    prices: {input_mtok: "0.50", output_mtok: "1.50"}
