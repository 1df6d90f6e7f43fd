"""Lists the dimensions of well-known models, as their config.json files and model cards give them."""

from cluster.models.metadata import from_transformers_config


def _model(architecture, layers, hidden, heads, kv_heads, context, billions, **more):
    config = {
        "architectures": [architecture],
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": context,
        "torch_dtype": "bfloat16",
    }
    return from_transformers_config(config | more, int(billions * 2e9), None)


FACTS = {
    "Llama-2-7B": _model("LlamaForCausalLM", 32, 4096, 32, 32, 4096, 6.74),
    "Llama-3.1-8B": _model("LlamaForCausalLM", 32, 4096, 32, 8, 131072, 8.03),
    "Llama-3.3-70B": _model("LlamaForCausalLM", 80, 8192, 64, 8, 131072, 70.55),
    "Mistral-Nemo-12B": _model("MistralForCausalLM", 40, 5120, 32, 8, 131072, 12.25, head_dim=128),
    "Qwen2.5-7B": _model("Qwen2ForCausalLM", 28, 3584, 28, 4, 32768, 7.62),
    "Gemma-2-9B": _model("Gemma2ForCausalLM", 42, 3584, 16, 8, 8192, 9.24, head_dim=256),
    # The weights of this one are given by their size, 6.1 GB.
    "Qwen3-8B-AWQ": _model("Qwen3ForCausalLM", 36, 4096, 32, 8, 40960, 3.05, quantization_config={"bits": 4}),
}
