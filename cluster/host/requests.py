"""Checks a request before it reaches an engine. An honest gateway has done the same, but the host cannot know that."""

from collections.abc import Collection, Iterator

import orjson

from cluster.common.errors import Invalid
from cluster.engines.dialects.media import checked_media

_NEVER = frozenset(
    {"chat_template", "mm_processor_kwargs", "media_io_kwargs", "prompt_embeds", "logits_processors", "vllm_xargs"}
    | {"kv_transfer_params", "ec_transfer_params"}
)
"""With these, vLLM would run a template, choose code to load or connect somewhere. No gateway sends them."""
_SCHEMAS = ("tools", "response_format", "structured_outputs", "json_schema")


def require_harmless(body: bytes, allows: Collection[str]) -> None:
    """Refuses a request that would make an engine reach into the owner's network or files."""
    try:
        request = orjson.loads(body)
    except orjson.JSONDecodeError:
        request = None
    if not isinstance(request, dict):
        raise Invalid("invalid_json", "The request is not a JSON object.")
    if refused := _NEVER & request.keys():
        raise Invalid("unsupported_parameter", f"A host takes no {min(refused)}.", param=min(refused))
    if "media-urls" not in allows:
        checked_media(_parts([value for name, value in request.items() if name not in _SCHEMAS]), hosts=())


def _parts(values: list[object]) -> Iterator[list[object]]:
    """Yields the parts of every `content`, since embeddings and reranking take media too, each in its own place."""
    while values:
        if isinstance(value := values.pop(), dict):
            if isinstance(content := value.get("content"), list | dict):
                yield [part for part in (content if isinstance(content, list) else [content]) if isinstance(part, dict)]
            values += value.values()
        elif isinstance(value, list):
            values += value
