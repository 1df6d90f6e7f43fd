"""Lists the dimensions of popular models, under the keys of their config.json files, and the sizes of their weights.

A key that a publisher leaves to its default is left out here too. This file imports nothing, so that
`tests/fixtures/kv_cache/make.py` can read it in vLLM's environment.
"""

MB = 10**6


def _config(architecture, model_type, layers, hidden, mlp, heads, kv_heads, vocab, context, **more):
    keys = {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "max_position_embeddings": context,
    }
    written = {key: value for key, value in keys.items() if value}
    return {"architectures": [architecture], "model_type": model_type, "torch_dtype": "bfloat16", **written, **more}


def _nested(architecture, model_type, text, /, **vision):
    text = {key: value for key, value in text.items() if key not in ("architectures", "torch_dtype")}
    outer = {"architectures": [architecture], "model_type": model_type, "torch_dtype": "bfloat16"}
    return outer | {"text_config": text, "vision_config": vision}


def _every(nth, layers, others):
    return [others if (index + 1) % nth else "full_attention" for index in range(layers)]


def _llama(*dimensions, **more):
    return _config("LlamaForCausalLM", "llama", *dimensions, **more)


def _gemma3(*dimensions, **more):
    rope = {"factor": 8.0, "rope_type": "linear"}
    text = _config("", "gemma3_text", *dimensions, None, None, sliding_window=1024, rope_scaling=rope, **more)
    return _nested("Gemma3ForConditionalGeneration", "gemma3", text, model_type="siglip_vision_model")


def _gpt_oss(layers, experts):
    return _config(
        *("GptOssForCausalLM", "gpt_oss", layers, 2880, 2880, 64, 8, 201088, 131072),
        **{"head_dim": 64, "sliding_window": 128, "layer_types": _every(2, layers, "sliding_attention")},
        **{"num_local_experts": experts, "num_experts_per_tok": 4, "quantization_config": {"quant_method": "mxfp4"}},
    )


_QWEN2 = {"sliding_window": 131072, "use_sliding_window": False}
_LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
_DELTA_NET = {
    **{"head_dim": 256, "full_attention_interval": 4, "linear_conv_kernel_dim": 4, "linear_num_key_heads": 16},
    **{"linear_key_head_dim": 128, "linear_value_head_dim": 128},
}

ARCHITECTURES = {
    "Llama-2-7B": (13_480 * MB, _llama(32, 4096, 11008, 32, 32, 32000, 4096)),
    "Llama-3.2-3B": (6_430 * MB, _llama(28, 3072, 8192, 24, 8, 128256, 131072, tie_word_embeddings=True)),
    "Llama-3.1-8B": (16_060 * MB, _llama(32, 4096, 14336, 32, 8, 128256, 131072)),
    "Llama-3.3-70B": (141_100 * MB, _llama(80, 8192, 28672, 64, 8, 128256, 131072)),
    "Llama-4-Scout": (
        217_300 * MB,
        _nested(
            *("Llama4ForConditionalGeneration", "llama4"),
            _config(
                *("", "llama4_text", 48, 5120, 8192, 40, 8, 202048, 10485760),
                **{"head_dim": 128, "attention_chunk_size": 8192, "num_local_experts": 16, "num_experts_per_tok": 1},
            ),
            model_type="llama4_vision_model",
        ),
    ),
    "Mistral-7B-v0.1": (
        14_480 * MB,
        _config("MistralForCausalLM", "mistral", 32, 4096, 14336, 32, 8, 32000, 32768, sliding_window=4096),
    ),
    "Mistral-Nemo-12B": (
        24_500 * MB,
        _config(
            *("MistralForCausalLM", "mistral", 40, 5120, 14336, 32, 8, 131072, 131072),
            **{"head_dim": 128, "sliding_window": None},
        ),
    ),
    "Mixtral-8x7B": (
        93_400 * MB,
        _config(
            *("MixtralForCausalLM", "mixtral", 32, 4096, 14336, 32, 8, 32000, 32768),
            **{"sliding_window": None, "num_local_experts": 8, "num_experts_per_tok": 2},
        ),
    ),
    "Qwen2.5-7B": (15_240 * MB, _config("Qwen2ForCausalLM", "qwen2", 28, 3584, 18944, 28, 4, 152064, 32768, **_QWEN2)),
    "Qwen3-8B": (
        16_380 * MB,
        _config("Qwen3ForCausalLM", "qwen3", 36, 4096, 12288, 32, 8, 151936, 40960, head_dim=128),
    ),
    "Qwen3-32B-AWQ": (
        19_300 * MB,
        _config(
            *("Qwen3ForCausalLM", "qwen3", 64, 5120, 25600, 64, 8, 151936, 40960),
            **{"head_dim": 128, "quantization_config": {"quant_method": "awq", "bits": 4}},
        ),
    ),
    "Qwen3-Coder-30B-A3B": (
        61_100 * MB,
        _config(
            *("Qwen3MoeForCausalLM", "qwen3_moe", 48, 2048, 6144, 32, 4, 151936, 262144),
            **{"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
        ),
    ),
    "Qwen3-Next-80B": (
        162_700 * MB,
        _config(
            *("Qwen3NextForCausalLM", "qwen3_next", 48, 2048, 5120, 16, 2, 151936, 262144),
            **{"linear_num_value_heads": 32, **_DELTA_NET},
            **{"num_experts": 512, "num_experts_per_tok": 10, "moe_intermediate_size": 512},
        ),
    ),
    "Qwen3.5-27B": (
        55_600 * MB,
        _nested(
            *("Qwen3_5ForConditionalGeneration", "qwen3_5"),
            _config(
                *("", "qwen3_5_text", 64, 5120, 17408, 24, 4, 248320, 262144),
                **{"linear_num_value_heads": 48, "layer_types": _every(4, 64, "linear_attention"), **_DELTA_NET},
                **{"mamba_ssm_dtype": "float32", "mtp_num_hidden_layers": 1},
            ),
            model_type="qwen3_5",
        ),
    ),
    "Gemma-2-9B": (
        18_480 * MB,
        _config("Gemma2ForCausalLM", "gemma2", 42, 3584, 14336, 16, 8, 256000, 8192, head_dim=256, sliding_window=4096),
    ),
    "Gemma-3-4B": (8_600 * MB, _gemma3(34, 2560, 10240, None, None)),
    "Gemma-3-27B": (54_860 * MB, _gemma3(62, 5376, 21504, 32, 16, head_dim=128)),
    "gpt-oss-20b": (13_760 * MB, _gpt_oss(24, 32)),
    "gpt-oss-120b": (65_250 * MB, _gpt_oss(36, 128)),
    "Phi-4": (29_320 * MB, _config("Phi3ForCausalLM", "phi3", 40, 5120, 17920, 40, 10, 100352, 16384)),
    "Command-R7B": (
        16_060 * MB,
        _config(
            *("Cohere2ForCausalLM", "cohere2", 32, 4096, 14336, 32, 8, 256000, 132096),
            **{"head_dim": 128, "sliding_window": 4096, "sliding_window_pattern": 4},
        ),
    ),
    "GLM-4.5-Air": (
        220_900 * MB,
        _config(
            *("Glm4MoeForCausalLM", "glm4_moe", 46, 4096, 10944, 96, 8, 151552, 131072),
            **{"head_dim": 128, "n_routed_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1408},
            num_nextn_predict_layers=1,
        ),
    ),
    "DeepSeek-V2-Lite": (
        31_400 * MB,
        _config(
            *("DeepseekV2ForCausalLM", "deepseek_v2", 27, 2048, 10944, 16, 16, 102400, 163840),
            **{"n_routed_experts": 64, "num_experts_per_tok": 6, "moe_intermediate_size": 1408, **_LATENT},
            q_lora_rank=None,
        ),
    ),
    "DeepSeek-V3": (
        688_600 * MB,
        _config(
            *("DeepseekV3ForCausalLM", "deepseek_v3", 61, 7168, 18432, 128, 128, 129280, 163840),
            **{"n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048, **_LATENT},
            **{"num_nextn_predict_layers": 1, "quantization_config": {"quant_method": "fp8"}},
        ),
    ),
    "Nemotron-Nano-9B-v2": (
        17_800 * MB,
        _config(
            *("NemotronHForCausalLM", "nemotron_h", 56, 4480, 15680, 40, 8, 131072, 131072),
            hybrid_override_pattern="M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-",
            **{"head_dim": 128, "mamba_num_heads": 128, "mamba_head_dim": 80, "ssm_state_size": 128},
            **{"n_groups": 8, "conv_kernel": 4},
        ),
    ),
    "Granite-4.0-H-Small": (
        64_400 * MB,
        _config(
            *("GraniteMoeHybridForCausalLM", "granitemoehybrid", 40, 4096, 768, 32, 8, 100352, 131072),
            layer_types=["attention" if index % 10 == 5 else "mamba" for index in range(40)],
            **{"mamba_n_heads": 128, "mamba_d_head": 64, "mamba_d_state": 128, "mamba_n_groups": 1},
            **{"mamba_d_conv": 4, "mamba_expand": 2, "num_local_experts": 72, "num_experts_per_tok": 10},
        ),
    ),
}
"""Maps each model's name to the bytes of its weights and its config.json."""
