"""Estimates the memory of vLLM, which loads safetensors and pages one pool of KV cache among all its slots.

The pool follows vLLM's own arithmetic, with which `tests/fixtures/kv_cache` compares it. The overhead is an upper bound
on each part that vLLM measures, since it measures nothing once it is given the pool's size.
"""

import math
from collections import Counter

from cluster.common.units import GIB, MIB
from cluster.config.engine_args import flag_number, flag_value, has_flag
from cluster.config.models import ModelConfig
from cluster.devices.estimate import CPU_GROWTH, LONGEST_CONTEXT, Estimate
from cluster.devices.loras import lora_slots
from cluster.devices.parallelism import parallelism
from cluster.devices.steps import vllm_step_tokens
from cluster.protocol.devices import Device
from cluster.protocol.engine_choice import speculation
from cluster.protocol.engines import Footprint
from cluster.protocol.models import Layers, ModelMetadata

_MOST_SLOTS = 64
_CHAT_TOKENS, _SEAT_TOKENS = 2048, 8192
"""A default slot needs room in the pool for a request of the first length. Most seats are sold at the second."""
_SPARE_BLOCKS = 16
"""These cover the block that vLLM keeps back, and the larger blocks of some attention kernels."""
_QUANTIZED_WEIGHT_BYTES = {
    **dict.fromkeys(["fp8", "fp8_per_tensor", "fp8_per_block", "fp8_per_channel"], 1.0),
    **{"mxfp8": 33 / 32, "mxfp4": 17 / 32, "bitsandbytes": 0.6},
}
"""These methods quantise every layer as it is loaded. bitsandbytes needs a plugin."""

_RUNTIME_BYTES = GIB
"""CUDA's context, and the kernels' code and workspaces."""
_GRAPH_BYTES = 256 * MIB, 8 * MIB
"""CUDA graphs take the first amount, and the second for each layer."""
_NCCL_BYTES = 1792 * MIB
_ENCODER_BYTES = 2 * GIB
"""vLLM starts by encoding the largest images or audio that a step could hold."""
_BYTES_PER_LOGIT = 40
"""The sampler sorts each slot's logits, and keeps several copies of them."""
_LATENT_PREFILL_TOKENS, _LATENT_HEAD_VALUES = 65_536, 448
"""Latent attention expands this many cached tokens at a time, to about this many values for each head."""


class PagedEstimate(Estimate):
    """The pool may shrink until it holds just one whole context."""

    def __init__(self, model: ModelConfig, metadata: ModelMetadata, device: Device) -> None:
        self._model, self._metadata, self._device = model, metadata, device
        self._split, self._speculation = parallelism(model, metadata), speculation(model)
        # vLLM runs even 32-bit weights at 16 bits unless it is told otherwise.
        self._precision = 4 if flag_value(model.engine_args, "--dtype") in ("float32", "float") else 2
        self._weights_bytes = self._weights_per_device() + self._lora_bytes()
        self._stated_pool = int(flag_number(model.engine_args, "--kv-cache-memory-bytes", "--kv-cache-memory") or 0)
        if (share := flag_number(model.engine_args, "--gpu-memory-utilization")) and device.kind != "cpu":
            self.limit_bytes = math.inf if self._stated_pool else math.ceil(share * device.memory_bytes)
        if not model.is_pooling:
            self.growth = CPU_GROWTH if device.kind == "cpu" else (("context", LONGEST_CONTEXT), ("slots", _MOST_SLOTS))
        kv_dtype = model.kv_cache_dtype or flag_value(model.engine_args, "--kv-cache-dtype") or ""
        self._pool = BlockLayout(self._cached_layers(), 1 if kv_dtype.startswith("fp8") else self._precision)

    def footprint(self, context: int, slots: int, free_bytes: int) -> Footprint:
        weights, activations = self._weights_bytes, self._activation_bytes(context, slots)
        overhead, one = activations + self._runtime_bytes(), self._request_bytes(context, slots)
        least = self._least_pool(context, slots)
        if self.limit_bytes < math.inf:
            # vLLM then sizes the pool itself, and does not count all of its runtime against the limit.
            pool = max(least, int(self.limit_bytes) - weights - overhead)
            overhead = max(activations, int(self.limit_bytes) - weights - pool)
        else:
            room = free_bytes - weights - overhead
            pool = self._stated_pool or max(least, min(least + (slots - 1) * one, room))
        if not one:
            return Footprint(weights, overhead, 0, slots * context)
        seat_tokens = min(context, _SEAT_TOKENS)
        efficiency = min(1, (one / context) / (self._pool.request_bytes(seat_tokens) / seat_tokens))
        return Footprint(weights, overhead, pool, self._split.data * (pool * context // one), efficiency)

    def suits(self, context: int, slots: int, free_bytes: int) -> bool:
        # Written slots cannot give way, and a shorter context would make no more room for them.
        derived_slots = 0 if "slots" in self._model.model_fields_set else slots
        chats = derived_slots * self._pool.request_bytes(min(context, _CHAT_TOKENS)) // self._split.data
        besides = self._weights_bytes + self._activation_bytes(context, slots) + self._runtime_bytes()
        room = min(min(free_bytes, self.limit_bytes) - besides, self._stated_pool or math.inf)
        return max(self._least_pool(context, slots), chats) <= room

    def _least_pool(self, context: int, slots: int) -> int:
        """Kernels may round the blocks of unlike layers up in other ways, so those get a little more."""
        needed, block = self._request_bytes(context, slots), self._pool.block_bytes
        return needed + _SPARE_BLOCKS * block if self._pool.is_uniform else needed * 103 // 100 + block

    def _request_bytes(self, context: int, slots: int) -> int:
        in_flight = (self._split.pipeline + 1) * self._step_tokens(context, slots)
        return self._pool.request_bytes(context, in_flight, self._speculation.tokens)

    def _step_tokens(self, context: int, slots: int) -> int:
        return vllm_step_tokens(self._model, self._metadata, self._device, context, slots)

    def _cached_layers(self) -> list[Layers]:
        """Returns the layers on the fullest GPU, each with that GPU's part of its heads and of its state."""
        metadata, split = self._metadata, self._split
        if self._model.is_pooling and not metadata.architecture.endswith("CausalLM"):
            return []  # An encoder keeps no KV cache.
        own = [layers._replace(number=math.ceil(layers.number / split.pipeline)) for layers in metadata.layers]
        if metadata.draft:
            own += metadata.draft.layers
        elif self._speculation.has_layers:  # A draft head is one more layer like the model's own.
            own += [layers._replace(number=1, window=None) for layers in own if layers.kv_heads][-1:]
        ignores_windows = has_flag(self._model.engine_args, ["--disable-hybrid-kv-cache-manager"])
        return [
            layers._replace(
                kv_heads=math.ceil(layers.kv_heads / split.tensor),
                state_bytes=layers.state_bytes * self._precision // 2 // split.tensor,
                window=None if ignores_windows else layers.window,
            )
            for layers in own
        ]

    def _weights_per_device(self) -> int:
        metadata, shape, split = self._metadata, self._metadata.shape, self._split
        weights, table = float(metadata.weights_bytes), shape.vocabulary * shape.hidden_size * self._precision
        if metadata.bytes_per_weight:
            weights *= self._precision / metadata.bytes_per_weight
        tables = min(weights, table * (1 if shape.ties_embeddings else 2))
        layers = weights - tables
        if metadata.bytes_per_weight:  # Quantising at the start leaves the embeddings and the output layer as they are.
            method = self._model.quantization or flag_value(self._model.engine_args, "--quantization", "-q") or ""
            layers *= _QUANTIZED_WEIGHT_BYTES.get(method.lower(), self._precision) / self._precision
        # Data parallelism shares out only the experts. Each end of a pipeline holds one table of embeddings.
        layers *= 1 - shape.expert_share + shape.expert_share / split.data
        if split.pipeline > 1:
            layers, tables = layers * math.ceil(shape.depth / split.pipeline) / shape.depth, min(tables, table)
        # A draft model that cannot be read is taken to be as large as the largest in common use.
        draft = metadata.draft.weights_bytes if metadata.draft else weights / 10 * bool(self._speculation.source)
        offloaded = (flag_number(self._model.engine_args, "--cpu-offload-gb") or 0) * GIB
        return int(max(0, (layers + tables + draft) / split.tensor - offloaded))

    def _lora_bytes(self) -> int:
        """vLLM makes room for each adapter at its highest rank, in every linear layer and every expert."""
        if not self._model.takes_loras:
            return 0
        shape, (count, rank) = self._metadata.shape, lora_slots(self._model)
        per_rank = 8 * shape.hidden_size + 3 * max(shape.experts, 1) * (shape.hidden_size + shape.mlp_size)
        return count * rank * per_rank * math.ceil(shape.depth / self._split.pipeline) * self._precision

    def _activation_bytes(self, context: int, slots: int) -> int:
        shape, tensor = self._metadata.shape, self._split.tensor
        values = self._step_tokens(context, slots) * (8 * shape.hidden_size + 4 * shape.active_mlp_size // tensor)
        if shape.is_latent:
            values += min(8 * context, _LATENT_PREFILL_TOKENS) * shape.heads // tensor * _LATENT_HEAD_VALUES
        logits = 0 if self._model.is_pooling else slots * (1 + self._speculation.tokens) * shape.vocabulary
        return values * self._precision + logits * _BYTES_PER_LOGIT

    def _runtime_bytes(self) -> int:
        """Kernels also pad and repack the weights, which takes a little more than the files do."""
        shape, arguments = self._metadata.shape, self._model.engine_args
        graphs = 0 if has_flag(arguments, ["--enforce-eager"]) else _GRAPH_BYTES[0] + _GRAPH_BYTES[1] * shape.depth
        encoder = _ENCODER_BYTES * (shape.has_encoder and not has_flag(arguments, ["--language-model-only"]))
        return _RUNTIME_BYTES + graphs + encoder + _NCCL_BYTES * (self._model.gpus > 1) + self._weights_bytes // 50


class BlockLayout:
    """Lays layers out in blocks as vLLM does.

    Layers that keep the same tokens are of one kind. Kinds are cut into groups with equal numbers of layers, the last
    of them padded, and any block of the pool can hold one page of every layer of any group.
    """

    def __init__(self, layers: list[Layers], value_bytes: int) -> None:
        widths = {one: one.kv_heads * one.head_values * value_bytes for one in layers}
        widest, state = max(widths.values(), default=0), max((one.state_bytes for one in layers), default=0)
        # A page is made long enough to hold the whole state of a recurrent layer.
        block_tokens = 16 * max(1, math.ceil(state / (16 * widest))) if widest else 16
        page_bytes = max(block_tokens * widest, state)
        self._kinds: Counter[tuple[int, int | None]] = Counter()
        """Counts the layers by the tokens in one of their pages, which are 0 for a state, and by their window."""
        self.is_uniform = not state and len({one.window for one in layers}) <= 1
        for one in layers:
            divides = widths[one] and not self.is_uniform and page_bytes % widths[one] == 0
            tokens = page_bytes // widths[one] if divides else block_tokens
            self._kinds[tokens if widths[one] else 0, one.window] += one.number
        fewest, most = min(self._kinds.values(), default=0), max(self._kinds.values(), default=0)
        self._group = most if most < 1.5 * fewest else fewest
        in_all_layers = block_tokens * sum(widths[one] * one.number for one in layers)
        self.block_bytes = in_all_layers if self.is_uniform else self._group * page_bytes

    def request_bytes(self, tokens: int, in_flight_tokens: int = 1, speculative_tokens: int = 0) -> int:
        """Returns the most that a request of this length holds. A window also keeps the tokens of unfinished steps."""

        def pages(page_tokens: int, window: int | None) -> int:
            if not page_tokens:
                # The prefix cache keeps the state before the current one, and some kernels a third during a prompt.
                return 2 + speculative_tokens + (in_flight_tokens > 1)
            if window:
                return math.ceil(min(tokens, window - 1 + in_flight_tokens) / page_tokens) + 1
            return math.ceil(tokens / page_tokens)

        blocks = sum(math.ceil(count / self._group) * pages(*kind) for kind, count in self._kinds.items())
        return blocks * self.block_bytes
