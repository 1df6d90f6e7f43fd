"""Writes Llama models of a few kilobytes, with seeded weights, in the layouts that real ones have."""

import json
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

FIXTURES = Path(__file__).parents[1] / "fixtures" / "conversion"

_BASE = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "torch_dtype": "float32",
    "vocab_size": 448,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
CONFIGS = {
    "llama-3": _BASE | {"head_dim": 32, "rope_theta": 500.0, "rope_scaling": _LLAMA_3_ROPE},
    "sentencepiece": _BASE | {"architectures": ["MistralForCausalLM"], "model_type": "mistral"},
}


def write_tiny_model(folder, name="llama-3", seed=0, **changes):
    config = CONFIGS[name] | changes
    hidden, inner, head = config["hidden_size"], config["intermediate_size"], config.get("head_dim", 16)
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    layer = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    shapes = {"model.embed_tokens": (448, hidden), "model.norm": (hidden,), "lm_head": (448, hidden)}
    shapes |= {f"model.layers.{n}.{part}": shape for n in range(2) for part, shape in layer.items()}
    random = np.random.RandomState(seed)  # the one generator that numpy promises never to change
    tensors = {
        f"{key}.weight": random.normal(len(shape) == 1, 0.2, shape).astype(np.float32) for key, shape in shapes.items()
    }
    # Only ASCII, in either tokenizer: llama.cpp refuses to return text that is not UTF-8.
    tensors["lm_head.weight"][:36] = tensors["lm_head.weight"][96:] = 0
    folder.mkdir(parents=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    special = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(special))
    shutil.copy(FIXTURES / f"{name}.tokenizer.json", folder / "tokenizer.json")
    return folder


def write_lora(folder, base, merged=None, rank=4, seed=1, **settings):
    """Writes an adapter of all the base's layers as PEFT does, and in `merged` the model that the two make together."""
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": "all-linear"} | settings
    weights, tensors, random = load_file(base / "model.safetensors"), {}, np.random.RandomState(seed)
    for key in sorted(key for key in weights if key.endswith("_proj.weight")):
        rows, columns = weights[key].shape
        a, b = (random.normal(0, 0.15, shape).astype(np.float16) for shape in ((rank, columns), (rows, rank)))
        name = f"base_model.model.{key.removesuffix('.weight')}"
        tensors |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
        weights[key] = weights[key] + 2 * b.astype(np.float32) @ a.astype(np.float32)
    folder.mkdir(parents=True)
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    (folder / "adapter_config.json").write_text(json.dumps(config))
    if merged:
        save_file(weights, shutil.copytree(base, merged) / "model.safetensors", {"format": "pt"})
    return folder
