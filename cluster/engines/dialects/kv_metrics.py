"""Reads the size and the use of a KV cache, and the tokens that went into it, from vLLM's metrics."""

import re
from typing import NamedTuple

_CONFIG = re.compile(rb"\nvllm:cache_config_info\{([^\n]*)")
_USAGE = re.compile(rb"\nvllm:(?:kv|gpu)_cache_usage_perc(?:\{[^\n]*\})? (\d+(?:\.\d*)?(?:e-?\d+)?)(?=\s)")
"""Older versions say gpu. Despite its name the value is a fraction, and leaves out blocks that are only cached."""
_PROMPT_TOKENS = re.compile(rb"\nvllm:prompt_tokens_total(?:\{[^\n]*\})? (\d+(?:\.\d*)?(?:e\+?\d+)?)(?=\s)")
_COUNT_LABEL = re.compile(rb'\b(\w++)="(\d{1,12})"')


class KvReading(NamedTuple):
    tokens: int | None = None
    """The cache holds this many tokens in all."""
    used_share: float | None = None
    prompt_tokens: float = 0
    """The engine has read this many since it started."""


def parse_kv_metrics(text: bytes) -> KvReading:
    """With data parallelism each engine has its own lines. Their sizes add up, and their shares are averaged."""
    text = b"\n%b\n" % text
    tokens = 0
    for labels in _CONFIG.findall(text):
        counts = {name: int(count) for name, count in _COUNT_LABEL.findall(labels)}
        # Blocks times their size is too much for a model with several kinds of layer, but older versions say no more.
        tokens += counts.get(b"kv_cache_size_tokens") or counts.get(b"num_gpu_blocks", 0) * counts.get(b"block_size", 0)
    shares = [min(float(share), 1) for share in _USAGE.findall(text)]
    used_share, read = sum(shares) / len(shares) if shares else None, sum(map(float, _PROMPT_TOKENS.findall(text)))
    return KvReading(tokens if 0 < tokens < 1 << 40 else None, used_share, read)
