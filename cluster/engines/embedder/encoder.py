"""Turns tokens into vectors or scores, as the model's own files prescribe."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from cluster.engines.embedder.tokenizer import Tokens, read_json

Vectors = NDArray[np.float32]

_POOLING = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max", "lasttoken": "lasttoken"}
_MODULES = {"Transformer", "Pooling", "Normalize"}


class Encoder:
    """One model's ONNX graph."""

    def __init__(self, folder: Path, graph: Path, threads: int = 0) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        # Its threads would otherwise spin between batches, on the cores that the gateway needs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self.session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        self._padding = read_json(folder / "config.json", {}).get("pad_token_id") or 0
        self._pooling, self._normalizes = read_pooling(folder)

    def embed(self, batch: Sequence[Tokens]) -> Vectors:
        states, mask = self._run(batch)
        vectors = (states if states.ndim == 2 else pool(states, mask, self._pooling)).astype(np.float32)
        if vectors.shape[1] == 1:
            raise SystemExit("The model gives a score for each input, and no vector. Serve it with task: rerank.")
        if self._normalizes:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return np.ascontiguousarray(vectors)

    def score(self, batch: Sequence[Tokens]) -> list[float]:
        """Returns the sigmoid of each pair's logit, in 64 bits, so that the best pairs do not all round to 1."""
        logits, _ = self._run(batch)
        if logits.size != len(batch):
            raise SystemExit("The model does not give one score for a pair of texts. Only a cross-encoder can rerank.")
        return list(np.exp(-np.logaddexp(0, -logits.ravel().astype(np.float64))))

    def _run(self, batch: Sequence[Tokens]) -> tuple[Any, NDArray[np.bool_]]:
        """Pads the inputs to one length, and returns the graph's first output and the mask that leaves padding out."""
        lengths = np.array([len(one) for one in batch])
        mask = np.arange(lengths.max()) < lengths[:, None]
        ids, types = np.full(mask.shape, self._padding, np.int64), np.zeros(mask.shape, np.int64)
        ids[mask], types[mask] = np.concatenate(batch).T
        inputs = {
            "input_ids": ids,
            "attention_mask": mask.astype(np.int64),
            "token_type_ids": types,
            "position_ids": mask.cumsum(axis=1) - 1,
        }
        outputs = self.session.run(None, {wanted.name: inputs[wanted.name] for wanted in self.session.get_inputs()})
        return outputs[0], mask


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


def read_pooling(folder: Path) -> tuple[str, bool]:
    """Returns the model's pooling mode and whether it normalises, from the files of sentence-transformers.

    A model without those files pools by the mean, and normalises.
    """
    modules = {module["type"].rpartition(".")[2]: module["path"] for module in read_json(folder / "modules.json", [])}
    if unknown := modules.keys() - _MODULES:
        raise SystemExit(f"The model has a {min(unknown)} layer after its graph. Serve it with engine: vllm.")
    config = read_json(folder / modules.get("Pooling", "1_Pooling") / "config.json", {})
    chosen = [key.removeprefix("pooling_mode_") for key in config if key.startswith("pooling_mode_") and config[key]]
    mode = config.get("pooling_mode") or "+".join(_POOLING.get(name, name) for name in chosen) or "mean"
    if mode not in _POOLING.values():
        raise SystemExit(f"The model pools by {mode}, which the embedder cannot. Serve it with engine: vllm.")
    return mode, not modules or "Normalize" in modules
