"""Converts a model's tokenizer.json to llama.cpp's vocabulary."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf

from cluster.devices.convertible import NotConvertible

_LLAMA_3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp knows ways of splitting text by name. A wrong one still runs, and answers worse.
_SPLITTERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_LLAMA_3_SPLIT, "ByteLevel"): "llama-bpe",
}


def add_vocabulary(writer: gguf.GGUFWriter, folder: Path, size: int) -> None:
    """Adds the tokenizer in `folder` to a GGUF file, padded to `size` tokens."""
    if not (folder / "tokenizer.json").is_file():
        raise NotConvertible("a model without a tokenizer.json")
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    if tokenizer["model"]["type"] != "BPE":
        raise NotConvertible(f"a model with a {tokenizer['model']['type']} tokenizer")
    sentencepiece = bool(tokenizer["model"].get("byte_fallback"))

    tokens = {number: (f"[PAD{number}]", gguf.TokenType.UNUSED) for number in range(size)}
    for text, number in tokenizer["model"]["vocab"].items():
        is_byte = sentencepiece and re.fullmatch("<0x[0-9A-F]{2}>", text)
        tokens[number] = (text, gguf.TokenType.BYTE if is_byte else gguf.TokenType.NORMAL)
    for added in tokenizer["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        tokens[added["id"]] = (added["content"], kind)
    texts, kinds = zip(*(tokens[number] for number in range(size)), strict=True)

    writer.add_tokenizer_model("llama" if sentencepiece else "gpt2")
    writer.add_tokenizer_pre("default" if sentencepiece else _splitter(tokenizer["pre_tokenizer"] or {}))
    writer.add_token_list(texts)
    writer.add_token_types(kinds)
    if sentencepiece:
        writer.add_token_scores(_scores(texts, tokenizer["model"]["merges"]))
    special = gguf.SpecialVocab(folder, load_merges=not sentencepiece, n_vocab=size)
    special.add_special_token.setdefault("bos", False)  # llama.cpp would otherwise guess.
    special.add_to_gguf(writer, quiet=True)


def _splitter(pre_tokenizer: Mapping[str, Any]) -> str:
    """Returns llama.cpp's name for the way in which this tokenizer splits text."""
    steps = pre_tokenizer.get("pretokenizers", [pre_tokenizer])
    signature = tuple(step.get("pattern", {}).get("Regex", step.get("type")) for step in steps)
    if signature not in _SPLITTERS:
        raise NotConvertible("a model whose tokenizer splits text in a way of its own")
    return _SPLITTERS[signature]


def _scores(texts: tuple[str, ...], merges: list[str | list[str]]) -> list[float]:
    """Returns a score for each token. llama.cpp joins the pair that scores highest, so earlier merges score higher."""
    ranks: dict[str, int] = {}
    for rank, merge in enumerate(merges):
        ranks.setdefault("".join(merge.split(" ") if isinstance(merge, str) else merge), rank)
    return [-float(ranks.get(text, len(merges))) for text in texts]
