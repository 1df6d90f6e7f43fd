"""Starts LiteLLM and vllm-router for comparison, from the environment that `make bench` installs them in."""

import json
import secrets
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from loadtest.harness import Target, free_port, serving

_PROGRAMS = Path(__file__).parents[1] / ".venv-peers/bin"
_LISTS = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")
_LITELLM_ENVIRONMENT = {
    **{f"LITELLM_LOCAL_{name}": "True" for name in _LISTS},  # It would otherwise download each list.
    "LITELLM_TELEMETRY_DISABLED": "True",
    "HF_HUB_OFFLINE": "1",  # It would otherwise download tokenizers.
    # LiteLLM's guide to production advises these two. The first also keeps it from reading a .env file.
    "LITELLM_MODE": "PRODUCTION",
    "LITELLM_LOG": "CRITICAL",
}


@contextmanager
def litellm(engines: Mapping[str, Target], limits: Mapping[str, int] | None = None) -> Iterator[dict[str, Target]]:
    """Serves each engine under its name. A request beyond a name's limit gets 429, since LiteLLM has no queue."""
    port, key = free_port(), f"sk-{secrets.token_hex(16)}"
    models = []
    for name, engine in engines.items():
        upstream = {"model": f"hosted_vllm/{engine.model}", "api_base": f"{engine.url}/v1", "api_key": engine.key}
        limit = {"max_parallel_requests": limits[name]} if limits and name in limits else {}
        models.append({"model_name": name, "litellm_params": upstream | limit})
    config: dict[str, Any] = {"model_list": models, "general_settings": {"master_key": key}}
    if limits:
        # LiteLLM's retries back off for seconds, and a cooldown shuts the name, both while the engine has free slots.
        config["router_settings"] = {"num_retries": 0, "disable_cooldowns": True}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "litellm.yaml"
        file.write_text(json.dumps(config))
        command = [program("litellm"), f"--config={file}", "--host=127.0.0.1", f"--port={port}"]
        with serving(command, port, "/health/liveliness", **_LITELLM_ENVIRONMENT) as process:
            yield {name: Target(f"http://127.0.0.1:{port}", name, key, process) for name in engines}


@contextmanager
def vllm_router(engine: Target) -> Iterator[Target]:
    port = free_port()
    command = [
        *(program("vllm-router"), "--host=127.0.0.1", f"--port={port}", f"--worker-urls={engine.url}"),
        *("--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}", "--log-level=error"),
    ]
    with serving(command, port, "/health") as process:
        yield Target(f"http://127.0.0.1:{port}", engine.model, engine.key, process)


def program(name: str) -> str:
    """Returns the path of a peer's program, or exits with advice on how to install it."""
    if not (_PROGRAMS / name).exists():
        raise SystemExit(f"{name} is not installed. Run `make .venv-peers/installed`, or leave it out of --targets.")
    return str(_PROGRAMS / name)
