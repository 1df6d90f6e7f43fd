"""Every request field that OpenAI, vLLM or llama.cpp defines and that can change an answer, and who honours it.

A field that is not named here is ignored: nobody defines it, or it cannot change an answer, like `user` and `priority`.
"""

from typing import Literal

from cluster.common.errors import Invalid
from cluster.config.engines import Dialect
from serve_app.pipeline.request_schema import LlamaCppSampling

Endpoint = Literal["chat/completions", "completions", "embeddings"]


def _names(words: str) -> frozenset[str]:
    return frozenset(words.split())


_SAMPLING = _names("n stop seed temperature top_p logit_bias frequency_penalty presence_penalty logprobs")
_CHAT = _SAMPLING | _names("messages top_logprobs response_format tools tool_choice parallel_tool_calls")
_ENGINE_CHAT = _CHAT | _names("chat_template_kwargs add_generation_prompt continue_final_message")
_ENGINES = _names("top_k min_p ignore_eos")
_LLAMACPP = _ENGINES | frozenset(LlamaCppSampling.model_fields)
_VLLM_TOKENIZER = _names("truncate_prompt_tokens truncation_side add_special_tokens")
_VLLM = _ENGINES.union(
    _VLLM_TOKENIZER,
    _names("repetition_penalty min_tokens stop_token_ids allowed_token_ids bad_words structured_outputs"),
    _names("skip_special_tokens spaces_between_special_tokens include_stop_str_in_output thinking_token_budget"),
    _names("repetition_detection logprob_token_ids return_token_ids return_tokens_as_token_ids echo"),
)
_EMBEDDING = _names("input encoding_format dimensions")

HONOURED: dict[Endpoint, dict[Dialect, frozenset[str]]] = {
    "chat/completions": {
        "openai": _CHAT | _names("reasoning_effort verbosity"),
        "vllm": _ENGINE_CHAT | _VLLM | _names("reasoning_effort include_reasoning documents"),
        "llamacpp": _ENGINE_CHAT | _LLAMACPP | _names("reasoning_format"),
    },
    "completions": {
        "openai": _SAMPLING | _names("prompt suffix echo response_format"),
        "vllm": _SAMPLING | _VLLM | _names("prompt suffix response_format"),
        "llamacpp": _SAMPLING | _LLAMACPP | _names("prompt"),
    },
    "embeddings": {
        "openai": _EMBEDDING,
        "vllm": _EMBEDDING | _VLLM_TOKENIZER | _names("use_activation"),
        "llamacpp": _EMBEDDING,
    },
}
"""What reaches a replica. Fields pass by list, since engines have many that escape slots, budgets or caches."""

_TRANSLATED = _names("guided_json guided_regex guided_choice guided_grammar guided_whitespace_pattern structural_tag")
_INSTEAD = {
    "functions": "Send them as tools.",
    "function_call": "Use tool_choice.",
    "prompt_logprobs": "Use /v1/completions with echo and logprobs.",
    "n_predict": "Use max_tokens.",
    "n_cmpl": "Use n.",
    "n_probs": "Use logprobs.",
    "reasoning_budget_tokens": "Use thinking_token_budget.",
}
_NEVER_IN_GENERATION = frozenset(_INSTEAD).union(
    _names("audio modalities moderation web_search_options best_of"),  # OpenAI's
    _names("use_beam_search length_penalty watermarking chat_template prompt_embeds vllm_xargs"),  # vLLM's
    _names("mm_processor_kwargs media_io_kwargs kv_transfer_params ec_transfer_params return_prompt_text"),
    _names("return_weight_versions return_token_offsets routed_experts_prompt_start"),
    _names("lora n_keep n_discard post_sampling_probs return_tokens response_fields preserved_tokens"),  # llama.cpp's
    _names("grammar_lazy grammar_triggers grammar_type chat_format chat_parser generation_prompt parse_tool_calls"),
    _names("reasoning_control reasoning_budget_message reasoning_budget_start_tag reasoning_budget_end_tag"),
    _names("reasoning_budget_end_tags"),
)
_NEVER: dict[Endpoint, frozenset[str]] = {
    "chat/completions": _NEVER_IN_GENERATION,
    "completions": _NEVER_IN_GENERATION,
    "embeddings": _names("padding embed_dtype endianness normalize embd_normalize mm_processor_kwargs chat_template"),
}
"""Slotbook cannot meter these, cannot stream them, or would let one tenant change the engine for all."""

DEFINED = {
    endpoint: never.union(*HONOURED[endpoint].values(), () if endpoint == "embeddings" else _TRANSLATED)
    for endpoint, never in _NEVER.items()
}

_NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(_names("repetition_penalty repeat_penalty length_penalty typical_p best_of n_cmpl"), (1,)),
    **dict.fromkeys(_names("skip_special_tokens spaces_between_special_tokens add_generation_prompt"), (True,)),
    **dict.fromkeys(_names("include_reasoning use_activation normalize"), (True,)),
    **dict.fromkeys(_names("thinking_token_budget thinking_budget_tokens reasoning_budget_tokens n_predict"), (-1,)),
    **dict.fromkeys(_names("prompt_logprobs web_search_options add_special_tokens watermarking"), ()),
    **dict.fromkeys(_names("top_k top_n_sigma"), (0, -1)),
    "adaptive_target": (-1,),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "function_call": ("none",),
    "response_format": ({"type": "text"},),
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
    "padding": ("do_not_pad",),
    "embd_normalize": (2,),
}
_TUNING = _names("mirostat_tau mirostat_eta xtc_threshold dynatemp_exponent adaptive_decay").union(
    _names("dry_base dry_allowed_length dry_penalty_last_n dry_sequence_breakers")
)
"""These do nothing unless another field, such as `mirostat`, turns their sampler on."""


def is_neutral(name: str, value: object) -> bool:
    """Many clients send every field, with a value that asks for nothing. For most fields that is an empty one."""
    return value in _NEUTRAL[name] if name in _NEUTRAL else not value or name in _TUNING


def unsupported(endpoint: Endpoint, name: str) -> Invalid:
    if dialects := [dialect for dialect, names in HONOURED[endpoint].items() if name in names]:
        cause = f"this model's server would ignore it. Leave it out; it needs the dialect {' or '.join(dialects)}."
    elif name in _TRANSLATED:
        cause = "this model's server would ignore it. Leave it out, or use response_format."
    else:
        cause = f"Slotbook does not support it. {_INSTEAD.get(name, 'Leave it out.')}"
    return Invalid("unsupported_parameter", f"{name}: {cause}", param=name)
