"""vLLM's dialect, which the simulated engine speaks too."""

# ruff: noqa: RUF012 (DialectAdapter declares these attributes as read-only mappings.)

from cluster.common.chunks import Json
from cluster.engines.dialects.adapter import DialectAdapter, Endpoint, JsonParser, RunningCounts, field_names

_TOKENIZER_FIELDS = field_names("truncate_prompt_tokens truncation_side add_special_tokens")
_OWN_NAMES = {"repeat_penalty": "repetition_penalty", "thinking_budget_tokens": "thinking_token_budget"}
_GUIDED = {f"guided_{kind}": kind for kind in ("json", "regex", "choice", "grammar", "whitespace_pattern")}
_STRUCTURED_OUTPUTS = _GUIDED | {"json_schema": "json", "grammar": "grammar", "structural_tag": "structural_tag"}
"""The key in `structured_outputs` for each of vLLM's older constraints, and for each of llama.cpp's."""
_HARMONY_TURN = [200006, 173781]
"""A prompt of gpt-oss ends with these ids, `<|start|>assistant`. vLLM's parser for it always expects a new message."""


class VllmDialect(DialectAdapter):
    """Counts tokens in every chunk, salts its prefix cache, and continues an answer from its token ids."""

    generation_fields = _TOKENIZER_FIELDS | field_names(
        "top_k min_p ignore_eos repetition_penalty min_tokens stop_token_ids allowed_token_ids bad_words echo "
        "structured_outputs skip_special_tokens spaces_between_special_tokens include_stop_str_in_output "
        "thinking_token_budget repetition_detection logprob_token_ids return_token_ids return_tokens_as_token_ids"
    )
    chat_fields = field_names(
        "chat_template_kwargs add_generation_prompt continue_final_message reasoning_effort include_reasoning documents"
    )
    completion_fields = field_names("suffix response_format")
    embedding_fields = _TOKENIZER_FIELDS | {"use_activation"}
    rerank_fields = field_names(
        "truncate_prompt_tokens truncation_side use_activation max_tokens_per_query max_tokens_per_doc instruction"
    )
    translated = frozenset({*_GUIDED, "structural_tag"})
    refused = field_names(
        "prompt_logprobs use_beam_search length_penalty watermarking chat_template prompt_embeds vllm_xargs "
        "mm_processor_kwargs media_io_kwargs kv_transfer_params ec_transfer_params return_prompt_text "
        "return_weight_versions return_token_offsets routed_experts_prompt_start"
    )
    refused_in_pooling = field_names("padding embed_dtype endianness normalize mm_processor_kwargs chat_template")
    truncation_fields = {"truncate_prompt_tokens": -1}
    alternatives = {"prompt_logprobs": "Use /v1/completions with echo and logprobs."}
    neutral_values = {
        **dict.fromkeys(field_names("repetition_penalty length_penalty"), (1,)),
        **dict.fromkeys(field_names("skip_special_tokens spaces_between_special_tokens"), (True,)),
        **dict.fromkeys(field_names("add_generation_prompt include_reasoning use_activation normalize"), (True,)),
        **dict.fromkeys(field_names("prompt_logprobs add_special_tokens watermarking"), ()),
        "thinking_token_budget": (-1,),
        "top_k": (0, -1),
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
        "padding": ("do_not_pad",),
    }
    reasoning_name = "reasoning"  # Some of its releases drop the older name.
    running_count_fields = ("usage", "completion_tokens", "prompt_tokens")
    has_cache_salt = True
    endless_fields = {"ignore_eos": True}
    can_continue = streams_token_ids = trims_continued_message = True

    def translate(self, endpoint: Endpoint, fields: Json, parse_json: JsonParser) -> None:
        self._rename(fields, _OWN_NAMES)
        for name in _STRUCTURED_OUTPUTS.keys() & fields.keys():
            if (value := fields.pop(name)) or value == {}:  # An empty schema still asks for JSON.
                fields["structured_outputs"] = {_STRUCTURED_OUTPUTS[name]: value} | fields.get("structured_outputs", {})

    def metering_fields(self, cache_salt: str) -> Json:
        options = {"include_usage": True, "continuous_usage_stats": True}
        return {"stream": True, "stream_options": options, "cache_salt": cache_salt}

    def continuation_fields(self, *, has_stops: bool, has_media: bool) -> Json:
        # Unless vLLM keeps a stop string in its output, its text lags behind its tokens.
        return {"return_token_ids": not has_media} | ({"include_stop_str_in_output": True} if has_stops else {})

    def limit_beyond_context(self, message: str) -> str | None:
        return message.split()[0] if "must be less than max_model_len" in message else None

    def chat_from_ids(self, ids: list[int]) -> Json:
        # This is meant for disaggregated prefill, but needs no connector. The parsers take their state from the ids.
        return {"kv_transfer_params": {"prompt_token_ids": ids}}

    def can_parse_rest(self, prompt_ids: list[int]) -> bool:
        return prompt_ids[-2:] != _HARMONY_TURN

    def take_running_counts(self, chunk: Json, choice: int | None, sequences: int) -> RunningCounts | None:
        if choice is None or not (usage := chunk.pop("usage", None)):
            return None
        details = usage.get("prompt_tokens_details")
        return RunningCounts(choice, usage.get("prompt_tokens"), usage.get("completion_tokens"), None, details)
