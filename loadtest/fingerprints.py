"""Measures on real engines the noise that the model check must tolerate, and the difference that it must catch.

Run it with `python -m loadtest.fingerprints`. It uses llama.cpp, and vLLM too if `vllm` is on the PATH.
"""

import asyncio
import os
import random
import shutil
import statistics
import tempfile
from pathlib import Path

import numpy as np
from gguf import GGUFReader

from cluster.common.paths import Paths
from cluster.config.models import ModelConfig
from cluster.config.schema import CacheConfig
from cluster.models.store import ModelStore
from cluster.protocol.models import ignore_progress
from cluster.protocol.snapshot import Replica
from cluster.protocol.verification import Fingerprint, distance
from loadtest.harness import Slotbook, slotbook
from serve_app.health.canary import send_canary, take_fingerprint
from serve_app.routing.upstreams import Upstreams

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLES = 24
SWAPS = {"two feed-forward matrices swapped": "ffn_down", "two attention matrices swapped": "attn_output"}


def with_swapped_layers(original: Path, copy: Path, tensor: str) -> str:
    """Makes a copy of a GGUF file in which one tensor is swapped between two layers."""
    shutil.copy(original, copy)
    tensors = {tensor.name: tensor.data for tensor in GGUFReader(copy, "r+").tensors}
    one, other = tensors[f"blk.10.{tensor}.weight"], tensors[f"blk.11.{tensor}.weight"]
    one[:], other[:] = np.array(other), np.array(one)
    return str(copy)


async def under_batching(upstreams: Upstreams, replica: Replica, count: int) -> list[Fingerprint]:
    """Takes fingerprints, each beside up to three other requests whose lengths vary."""
    rng, answers = random.Random(0), []
    for sample in range(count):
        prompts = [f"{sample} Tell a story.{' Go on.' * rng.randrange(10)}" for _ in range(sample % 4)]
        others = asyncio.gather(*(send_canary(upstreams, replica, prompt, 8) for prompt in prompts))
        await asyncio.sleep(rng.random() / 10)
        answers.append(await take_fingerprint(upstreams, replica))
        await others
    return answers


def report(name: str, ours: list[Fingerprint], theirs: list[Fingerprint]) -> None:
    gaps = [distance(one, other) or 0 for one in ours for other in theirs if one is not other]
    print(f"{name}: least {min(gaps):.3f}, median {statistics.median(gaps):.3f}, most {max(gaps):.3f}")


async def measure(server: Slotbook, engines: list[str]) -> None:
    os.environ["TENANT_KEY"], upstreams = server.key, Upstreams()

    def replica(model: str) -> Replica:
        return Replica(model, 4, "openai", model, url=f"{server.url}/v1", api_key_env="TENANT_KEY")

    noise = {engine: await under_batching(upstreams, replica(engine), SAMPLES) for engine in engines}
    for engine, answers in noise.items():
        report(f"{engine}, the same weights", answers, answers)
    for name, tensor in SWAPS.items():
        report(f"llamacpp, {name}", noise["llamacpp"], await under_batching(upstreams, replica(tensor), 4))
    print(f"tolerance: {ModelConfig.model_fields['check_tolerance'].default}")
    await upstreams.close()


def main() -> None:
    store = ModelStore(Paths.find().models, CacheConfig())
    original = store.fetch(ModelConfig(name="m", source=SMOL), ignore_progress, as_gguf=True).path
    engines = ["llamacpp", *["vllm"] * bool(shutil.which("vllm"))]
    arguments = {"llamacpp": "", "vllm": "--dtype float32 --enforce-eager"}
    models = [{"name": name, "source": SMOL, "engine": name, "engine_args": arguments[name]} for name in engines]
    with tempfile.TemporaryDirectory() as folder:
        for tensor in SWAPS.values():
            models.append(
                {"name": tensor, "source": with_swapped_layers(original, Path(folder, f"{tensor}.gguf"), tensor)}
            )
        with slotbook({"models": [model | {"context": "512"} for model in models]}) as server:
            asyncio.run(measure(server, engines))


if __name__ == "__main__":
    main()
