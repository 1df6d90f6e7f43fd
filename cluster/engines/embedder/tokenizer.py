"""Turns a text, or a pair of texts, into a model's tokens, and cuts them to its context as sentence-transformers does.

The tokenizers library could cut them itself. But before 1.0 it pairs up all the pieces that it cuts off two texts,
which takes gigabytes, and from 1.0 on it does not say whether it has cut anything.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from numpy.typing import NDArray

Tokens = NDArray[np.int32]
"""One input has a row for each token, with its id and its type. The type tells the texts of a pair apart."""


class Tokenized(NamedTuple):
    inputs: list[Tokens]
    truncated: bool


class Tokenizer:
    def __init__(self, folder: Path, context: int) -> None:
        self._tokenizer = read_tokenizer(folder)
        settings, own = (read_json(folder / f"{name}_config.json", {}) for name in ("tokenizer", "sentence_bert"))
        # RoBERTa has two positions that no token can take, and only these files say so.
        self._context = min(context, max(settings.get("model_max_length") or context, own.get("max_seq_length") or 0))
        self._keeps_end = settings.get("truncation_side") == "left"
        self._lowers = own.get("do_lower_case", False)

    def texts(self, inputs: Sequence[str | list[int]]) -> Tokenized:
        """Tokenizes each text. Token ids are taken as they are, or refused with ValueError."""
        template = _Template(self._tokenizer, "a")
        room = self._context - template.special_tokens
        texts = self._ids([one for one in inputs if isinstance(one, str)])
        framed = (template.around(self._cut(ids, room)) for ids in texts)
        tokens = [next(framed) if isinstance(one, str) else self._given(at, one) for at, one in enumerate(inputs)]
        if not all(map(len, tokens)):
            raise ValueError("An input has no tokens.")
        return Tokenized(tokens, any(len(ids) > room for ids in texts))

    def pairs(self, query: str, documents: Sequence[str], max_tokens_per_doc: int | None = None) -> Tokenized:
        """Joins the query to each document. Of a pair that does not fit, the longer text is cut first."""
        template = _Template(self._tokenizer, ("a", "b"))
        room = self._context - template.special_tokens
        first, *seconds = self._ids([query, *documents])
        seconds, pairs = [second[:max_tokens_per_doc] for second in seconds], []
        for second in seconds:
            shorter = min(len(first), len(second), room // 2)
            first_room = shorter if len(first) <= len(second) else room - shorter
            pairs.append(template.around(self._cut(first, first_room), self._cut(second, room - first_room)))
        return Tokenized(pairs, any(len(first) + len(second) > room for second in seconds))

    def _ids(self, texts: list[str]) -> list[list[int]]:
        texts = [text.lower() for text in texts] if self._lowers else texts
        return [one.ids for one in self._tokenizer.encode_batch(texts, add_special_tokens=False)]

    def _cut(self, ids: list[int], room: int) -> list[int]:
        return ids[max(len(ids) - room, 0) :] if self._keeps_end else ids[:room]

    def _given(self, index: int, ids: list[int]) -> Tokens:
        if len(ids) > self._context:
            raise ValueError(
                f"Input {index} has {len(ids)} tokens, but this model's maximum context length is "
                f"{self._context} tokens. Send fewer, or send text, which is cut to fit."
            )
        if min(ids) < 0 or max(ids) >= self._tokenizer.get_vocab_size():
            raise ValueError(f"Input {index} has token ids that are not this model's. Send it as text.")
        return np.column_stack([ids, [0] * len(ids)]).astype(np.int32)


class _Template:
    """The special tokens that a tokenizer puts around a text or a pair, as it shows them on an example."""

    def __init__(self, tokenizer: Any, example: str | tuple[str, str]) -> None:
        (whole,) = tokenizer.encode_batch([example])
        self._ids, self._types, self.special_tokens = whole.ids, whole.type_ids, len(whole.ids)
        self._gaps: list[slice] = []
        texts, end = [example] if isinstance(example, str) else list(example), 0
        for text in tokenizer.encode_batch(texts, add_special_tokens=False):
            start = self._ids.index(text.ids[0], end)
            self._gaps.append(slice(start, end := start + len(text.ids)))
            self.special_tokens -= len(text.ids)

    def around(self, *texts: list[int]) -> Tokens:
        ids, types = list(self._ids), list(self._types)
        for gap, text in zip(reversed(self._gaps), reversed(texts), strict=True):
            ids[gap], types[gap] = text, [types[gap.start]] * len(text)
        return np.column_stack([ids, types]).astype(np.int32)


def read_tokenizer(folder: Path) -> Any:
    """Returns a tokenizer that neither pads nor truncates. Its file often names a length that is not the model's."""
    settings = json.loads((folder / "tokenizer.json").read_bytes()) | {"padding": None, "truncation": None}
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(settings))
    # From tokenizers 1.0 on, only a compiled tokenizer encodes. The `vllm` extra still needs an earlier release.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def read_json(path: Path, otherwise: Any) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else otherwise
