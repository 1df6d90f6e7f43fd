"""Reads a model's context from the list that its provider gives at `GET /models`."""

from cluster.common.chunks import Json

_CONTEXT_FIELDS = (
    "max_model_len",  # vLLM and SGLang.
    "top_provider.context_length",  # OpenRouter, whose `context_length` is the most of all its providers.
    "context_length",  # Together and Fireworks.
    "context_window",  # Groq.
    "max_context_length",  # Mistral.
    "max_input_tokens",  # Anthropic and LiteLLM.
    "metadata.context_length",  # DeepInfra.
    "meta.n_ctx",  # llama.cpp. Its `n_ctx_train` is what the weights allow, and not what a slot has.
    "default_generation_settings.n_ctx",  # Older builds of llama.cpp give only this, at /props.
)


def find_model(listing: Json | list[Json], served_name: str) -> Json:
    """Returns the model's entry, or an empty one. A server with one model may call it anything, such as its file."""
    models = listing if isinstance(listing, list) else listing["data"]
    by_name = {model["id"]: model for model in models}
    # OpenRouter takes a way of routing, such as `:nitro`, after any name.
    return by_name.get(served_name) or by_name.get(served_name.split(":")[0]) or (models[0] if len(models) == 1 else {})


def context_in(entry: Json) -> int | None:
    for path in _CONTEXT_FIELDS:
        value: object = entry
        for name in path.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        if type(value) is int and 16 <= value <= 1 << 24:
            return value
    return None
