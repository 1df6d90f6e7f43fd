"""Turns the vocabulary in a GGUF file's header into a tokenizer.json, with which gateways count as llama.cpp does."""

from collections.abc import Mapping, Sequence
from typing import Any

LLAMA_3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_GPT_2_SPLIT = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_SPLITS = {
    "gpt-2": (_GPT_2_SPLIT,),
    "smollm": (r"\p{N}", _GPT_2_SPLIT),
    **dict.fromkeys(("qwen2", "qwen35", "deepseek-r1-qwen", "tekken"), (LLAMA_3_SPLIT.replace("{1,3}", ""),)),
}
"""llama.cpp knows ways of splitting text by name. Any other is taken for Llama 3's, which most recent ones resemble."""
_WHOLE_TYPES = (2, 3, 4)
"""Unknown, control and user-defined tokens are found in a text before it is split."""


def named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """Returns the tokens that a chat template may name."""
    numbers = {name: settings.get(f"tokenizer.ggml.{name}_id") for name in ("bos_token", "eos_token")}
    return {name: settings["tokenizer.ggml.tokens"][number] for name, number in numbers.items() if number is not None}


def tokenizer_of(settings: Mapping[str, Any]) -> dict[str, Any] | None:
    """Returns None unless the vocabulary is byte-level BPE or SentencePiece's, as those of chat models are."""
    header = {key.removeprefix("tokenizer.ggml."): value for key, value in settings.items()}
    if header.get("model") not in ("gpt2", "llama"):
        return None
    tokens, is_bytes = header["tokens"], header["model"] == "gpt2"
    vocabulary = {token: number for number, token in enumerate(tokens)}
    merges = header["merges"] if is_bytes else _merges(vocabulary, header["scores"])
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    whole = (number for number, kind in enumerate(header.get("token_type", ())) if kind in _WHOLE_TYPES)
    first = named_tokens(settings).get("bos_token") if header.get("add_bos_token", not is_bytes) else None
    return {
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, "byte_fallback": not is_bytes},
        "added_tokens": [{"id": number, "content": tokens[number], **flags} for number in whole],
        "pre_tokenizer": _byte_level(header.get("pre", "gpt-2")) if is_bytes else None,
        "normalizer": None if is_bytes else _visible_spaces(has_prefix=header.get("add_space_prefix", True)),
        "post_processor": _beginning_with(first, vocabulary[first]) if first else None,
    }


def _merges(vocabulary: Mapping[str, int], scores: Sequence[float]) -> list[tuple[str, str]]:
    """SentencePiece joins whichever two neighbours make the token with the highest score."""
    ranked = sorted(vocabulary, key=lambda token: -scores[vocabulary[token]])
    pairs = ((token[:cut], token[cut:]) for token in ranked for cut in range(1, len(token)))
    return [(left, right) for left, right in pairs if left in vocabulary and right in vocabulary]


def _byte_level(name: str) -> dict[str, Any]:
    patterns = _SPLITS.get(name, (LLAMA_3_SPLIT,))
    splits = ({"type": "Split", "pattern": {"Regex": one}, "behavior": "Isolated", "invert": False} for one in patterns)
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {"type": "Sequence", "pretokenizers": [*splits, to_bytes]}


def _visible_spaces(*, has_prefix: bool) -> dict[str, Any]:
    prefix = [{"type": "Prepend", "prepend": "▁"}] * has_prefix
    return {
        "type": "Sequence",
        "normalizers": [*prefix, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}],
    }


def _beginning_with(token: str, number: int) -> dict[str, Any]:
    single = [{"SpecialToken": {"id": token, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {token: {"id": token, "ids": [number], "tokens": [token]}},
    }
