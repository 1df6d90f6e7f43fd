"""Times a transformer with random weights, and reports the step model's error on points left out of its fit.

It needs only PyTorch. From the repository's root, run `python -m tests.gpu.step_probe`. On a GPU the transformer has
the dimensions of an 8B Llama, with as many layers as fit, and each step is a CUDA graph as in vLLM. On a CPU it is
tiny.
"""

import json
import statistics
import time
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right

from cluster.perf.step_model import StepModel

SHORT = 32
"""The profiler's streams hold about this much context."""


class Shape(NamedTuple):
    layers: int
    width: int
    heads: int
    kv_heads: int
    hidden: int
    vocabulary: int
    slots: int
    context: int
    prefill_per_step: int


LLAMA_8B = Shape(32, 4096, 32, 8, 14336, 128_256, slots=64, context=16_384, prefill_per_step=512)
TINY = Shape(2, 512, 8, 2, 1536, 4096, slots=16, context=2048, prefill_per_step=128)
_BYTES_PER_LAYER = 1 << 30
"""A layer of the 8B model takes 0.4 GiB, and its KV cache for eight whole contexts 0.5."""


class Prompt(NamedTuple):
    tokens: int
    seconds: float


class Transformer:
    def __init__(self, shape, device):
        self.shape, self.head = shape, shape.width // shape.heads
        self.options = {"device": device, "dtype": torch.bfloat16 if device == "cuda" else torch.float32}
        width, kv_width = shape.width, shape.kv_heads * self.head
        sizes = [(width + 2 * kv_width, width), (width, width), (2 * shape.hidden, width), (width, shape.hidden)]
        self.layers = [[self._random(*size) for size in sizes] for _ in range(shape.layers)]
        self.unembedding = self._random(shape.vocabulary, width)
        self.caches = [self._random(2, 8 * shape.context * kv_width) for _ in range(shape.layers)]

    def step_s(self, sequences, context, new=1):
        """Times a step in which each sequence reads `new` tokens, the last of which is at the position `context`."""
        inputs = self._random(sequences, new, self.shape.width)
        mask = causal_lower_right(new, context) if new > 1 else None
        return _median_time(lambda: self._forward(inputs, context, mask), inputs.is_cuda)

    def prompt_s(self, tokens):
        """Times a prompt that is read in chunks, with nothing else in its steps."""
        chunk = self.shape.prefill_per_step
        return sum(self.step_s(1, min(tokens, at + chunk), min(chunk, tokens - at)) for at in range(0, tokens, chunk))

    def _forward(self, x, context, mask):
        for (qkv, out, up, down), cache in zip(self.layers, self.caches, strict=True):
            x = x + functional.linear(self._attend(functional.linear(_norm(x), qkv), cache, context, mask), out)
            gate, value = functional.linear(_norm(x), up).chunk(2, dim=-1)
            x = x + functional.linear(functional.silu(gate) * value, down)
        return functional.linear(_norm(x[:, -1]), self.unembedding).argmax(dim=-1)

    def _attend(self, projected, cache, context, mask):
        (sequences, new, _), heads, kv_heads = projected.shape, self.shape.heads, self.shape.kv_heads
        parts = projected.view(sequences, new, -1, self.head).transpose(1, 2).split([heads, kv_heads, kv_heads], dim=1)
        size = sequences * kv_heads * context * self.head
        keys, values = (half[:size].view(sequences, kv_heads, context, self.head) for half in cache)
        keys[:, :, -new:], values[:, :, -new:] = parts[1:]
        if mask is None:  # The heads that share a key read it once, as in a paged kernel.
            queries = parts[0].reshape(sequences, kv_heads, -1, self.head)
        else:
            queries = parts[0].reshape(kv_heads, -1, new, self.head)
            keys, values = (part.transpose(0, 1).expand(-1, heads // kv_heads, -1, -1) for part in (keys, values))
        attended = functional.scaled_dot_product_attention(queries, keys, values, attn_mask=mask)
        return attended.reshape(sequences, heads, new, self.head).transpose(1, 2).flatten(2)

    def _random(self, *size):
        return torch.randn(*size, **self.options).mul_(0.02)


def _norm(x):
    return functional.rms_norm(x, x.shape[-1:])


def _median_time(step, is_cuda):
    step()
    if is_cuda:  # Launching the kernels one by one would time Python.
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        step = graph.replay
    times = []
    for _ in range(8):
        began_s = time.perf_counter()
        step()
        torch.cuda.synchronize() if is_cuda else None
        times.append(time.perf_counter() - began_s)
    return statistics.median(times[1:])


def fit(transformer):
    """Fits the step model to the points that Slotbook's profiler would measure."""
    shape, longest = transformer.shape, transformer.shape.context * 7 // 8
    batches = (1 << power for power in range(shape.slots.bit_length()))
    prompts = [
        Prompt(tokens, transformer.prompt_s(tokens)) for tokens in (longest // 64, longest // 16, longest // 4, longest)
    ]
    long_step = SimpleNamespace(sequences=8, context_tokens=8 * longest, seconds=transformer.step_s(8, longest))
    profile = SimpleNamespace(
        decode_tokens_per_s={batch: 1 / transformer.step_s(batch, SHORT) for batch in batches},
        prefill_tokens_per_s=longest / prompts[-1].seconds,
        long_steps=[long_step],
        prompts=prompts,
        prefill_per_step=shape.prefill_per_step,
        aborts_prefill=True,
    )
    return StepModel.fit(profile)


def left_out(transformer, model):
    """Yields the kind, sequences, context, time and predicted time of points that the fit has not seen."""
    slots, context = transformer.shape.slots, transformer.shape.context
    for batch in (3, 6, slots * 3 // 4):
        yield "batch", batch, SHORT, transformer.step_s(batch, SHORT), model.step_s(batch, batch * SHORT)
    for batch, tokens in [
        (1, context),
        (2, context // 4),
        (4, context // 2),
        (12, context // 2),
        (slots, context // 16),
    ]:
        yield "context", batch, tokens, transformer.step_s(batch, tokens), model.step_s(batch, batch * tokens)
    for tokens in (context // 32, context // 8, context // 2, context):
        predicted_s = model.prefill_s(tokens) + model.prefill_steps(tokens) * model.step_s(1)
        yield "prompt", 1, tokens, transformer.prompt_s(tokens), predicted_s


@torch.inference_mode()
def probe():
    if torch.cuda.is_available():
        layers = min(LLAMA_8B.layers, torch.cuda.mem_get_info()[0] // _BYTES_PER_LAYER - 3)
        name, transformer = torch.cuda.get_device_name(), Transformer(LLAMA_8B._replace(layers=layers), "cuda")
    else:
        name, transformer = "CPU", Transformer(TINY, "cpu")
    points = [
        {
            "kind": kind,
            "sequences": sequences,
            "tokens": tokens,
            "ms": round(1000 * seconds, 3),
            "error": round(seconds / predicted_s - 1, 3),
        }
        for kind, sequences, tokens, seconds, predicted_s in left_out(transformer, fit(transformer))
    ]
    worst = {
        kind: max((p["error"] for p in points if p["kind"] == kind), key=abs) for kind in ("batch", "context", "prompt")
    }
    return {
        "device": name,
        "torch": torch.__version__,
        "shape": transformer.shape._asdict(),
        "worst_error": worst,
        "points": points,
    }


if __name__ == "__main__":
    print(json.dumps(probe(), indent=1))
