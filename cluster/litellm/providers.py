"""Says where LiteLLM sends a model with each prefix, for the providers that speak OpenAI's API."""

from typing import NamedTuple

from cluster.config.engines import Dialect


class Provider(NamedTuple):
    url: str | None = None
    """LiteLLM uses this address if it is given no `api_base`."""
    key_variable: str | None = None
    """It names the key's variable, if that is not the prefix in capitals and then `_API_KEY`."""
    is_hosted: bool = True
    """A company runs it, so it needs a key, and its prices are the operator's cost."""
    dialect: Dialect = "openai"
    has_own_api: bool = False
    """LiteLLM speaks another API to it, so an `api_base` need not serve OpenAI's."""


_OWN_SERVER = Provider(is_hosted=False)
_OLLAMA = Provider("http://localhost:11434", "OLLAMA_API_KEY", is_hosted=False)

PROVIDERS = {
    "openai": Provider("https://api.openai.com/v1"),
    "azure": Provider(),
    "azure_ai": Provider(),
    "anthropic": Provider("https://api.anthropic.com/v1", has_own_api=True),
    "gemini": Provider("https://generativelanguage.googleapis.com/v1beta/openai", has_own_api=True),
    "cerebras": Provider("https://api.cerebras.ai/v1"),
    "dashscope": Provider("https://dashscope.aliyuncs.com/compatible-mode/v1"),
    "deepinfra": Provider("https://api.deepinfra.com/v1/openai"),
    "deepseek": Provider("https://api.deepseek.com/v1"),
    "fireworks_ai": Provider("https://api.fireworks.ai/inference/v1"),
    "groq": Provider("https://api.groq.com/openai/v1"),
    "minimax": Provider("https://api.minimax.io/v1"),
    "mistral": Provider("https://api.mistral.ai/v1"),
    "moonshot": Provider("https://api.moonshot.ai/v1"),
    "nebius": Provider("https://api.studio.nebius.ai/v1"),
    "nvidia_nim": Provider("https://integrate.api.nvidia.com/v1"),
    "openrouter": Provider("https://openrouter.ai/api/v1"),
    "sambanova": Provider("https://api.sambanova.ai/v1"),
    "together_ai": Provider("https://api.together.ai/v1", "TOGETHERAI_API_KEY"),
    "xai": Provider("https://api.x.ai/v1"),
    "zai": Provider("https://api.z.ai/api/paas/v4"),
    "hosted_vllm": Provider(is_hosted=False, dialect="vllm"),
    "llamafile": Provider("http://127.0.0.1:8080/v1", is_hosted=False),
    "ollama": _OLLAMA,
    "ollama_chat": _OLLAMA,
    **dict.fromkeys(("custom_openai", "openai_like", "litellm_proxy", "lm_studio", "infinity"), _OWN_SERVER),
}
