"""Turns text into token ids and token ids into vectors, as the model's own files prescribe."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from tokenizers import Tokenizer

Vectors = NDArray[np.float32]

_POOLING = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max", "lasttoken": "lasttoken"}
_MODULES = {"Transformer", "Pooling", "Normalize"}


class Encoder:
    """One model's tokenizer and ONNX graph."""

    def __init__(self, folder: Path, graph: Path, context: int, threads: int = 0) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        # Its threads would otherwise spin between batches, on the cores that the gateway needs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self.session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        self.tokenizer = read_tokenizer(folder)
        self.context = min(context, _read(folder / "tokenizer_config.json", {}).get("model_max_length", context))
        self._vocabulary = self.tokenizer.get_vocab_size()
        self._padding = _read(folder / "config.json", {}).get("pad_token_id") or 0
        self._pooling, self._normalizes = read_pooling(folder)

    def token_ids(self, inputs: Sequence[str | list[int]]) -> list[list[int]]:
        """Returns each input as token ids, or raises ValueError for one that the model cannot take."""
        encoded = iter(self.tokenizer.encode_batch([one for one in inputs if isinstance(one, str)]))
        ids = [next(encoded).ids if isinstance(one, str) else one for one in inputs]
        for index, one in enumerate(ids):
            if len(one) > self.context:
                raise ValueError(
                    f"Input {index} has {len(one)} tokens, but this model's maximum context length is "
                    f"{self.context}. Split it into shorter texts."
                )
            if not one or min(one) < 0 or max(one) >= self._vocabulary:
                raise ValueError(f"Input {index} is empty or has token ids that are not this model's. Send it as text.")
        return ids

    def embed(self, batch: Sequence[list[int]]) -> Vectors:
        """Pads the inputs to one length, runs the graph, and returns one vector for each."""
        lengths = np.array([len(one) for one in batch])
        mask = np.arange(lengths.max()) < lengths[:, None]
        ids = np.full(mask.shape, self._padding, np.int64)
        ids[mask] = np.concatenate(batch)
        inputs = {
            "input_ids": ids,
            "attention_mask": mask.astype(np.int64),
            "token_type_ids": np.zeros_like(ids),
            "position_ids": mask.cumsum(axis=1) - 1,
        }
        states = self.session.run(None, {wanted.name: inputs[wanted.name] for wanted in self.session.get_inputs()})[0]
        vectors = (states if states.ndim == 2 else pool(states, mask, self._pooling)).astype(np.float32)
        if self._normalizes:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return np.ascontiguousarray(vectors)


def pool(states: Vectors, mask: NDArray[np.bool_], mode: str) -> Any:
    """Reduces the states of each input's tokens to one vector. Padding, which `mask` leaves out, does not count."""
    lengths = mask.sum(axis=1)
    match mode:
        case "cls":
            return states[:, 0]
        case "lasttoken":
            return states[np.arange(len(states)), lengths - 1]
        case "max":
            return np.where(mask[..., None], states, -np.inf).max(axis=1)
        case _:
            return np.einsum("btd,bt->bd", states, mask.astype(states.dtype)) / lengths[:, None]


def read_tokenizer(folder: Path) -> Any:
    """Returns a tokenizer that neither pads nor truncates, so that a long text is refused instead of cut short."""
    settings = json.loads((folder / "tokenizer.json").read_bytes()) | {"padding": None, "truncation": None}
    tokenizer = Tokenizer.from_str(json.dumps(settings))
    # From tokenizers 1.0 on, only a compiled tokenizer encodes. The `vllm` extra still needs an earlier release.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def read_pooling(folder: Path) -> tuple[str, bool]:
    """Returns the model's pooling mode and whether it normalises, from the files of sentence-transformers.

    A model without those files pools by the mean, and normalises.
    """
    modules = {module["type"].rpartition(".")[2]: module["path"] for module in _read(folder / "modules.json", [])}
    if unknown := modules.keys() - _MODULES:
        raise SystemExit(f"The model has a {min(unknown)} layer after its graph. Serve it with engine: vllm.")
    config = _read(folder / modules.get("Pooling", "1_Pooling") / "config.json", {})
    chosen = [key.removeprefix("pooling_mode_") for key in config if key.startswith("pooling_mode_") and config[key]]
    mode = config.get("pooling_mode") or "+".join(_POOLING.get(name, name) for name in chosen) or "mean"
    if mode not in _POOLING.values():
        raise SystemExit(f"The model pools by {mode}, which the embedder cannot. Serve it with engine: vllm.")
    return mode, not modules or "Normalize" in modules


def _read(path: Path, otherwise: Any) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else otherwise
