"""Measures on llama.cpp how well a gateway counts an untrusted host's tokens, and what hidden checks tell apart.

Run it with `python -m loadtest.trust`. It compares no times, so the machine may be busy.
"""

import asyncio
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import orjson

from cluster.common.paths import Paths
from cluster.config.models import ModelConfig
from cluster.config.schema import CacheConfig
from cluster.devices.node import cpu_of
from cluster.engines.adapter import adapter_for
from cluster.models.store import ModelStore
from cluster.protocol.hosts import HostTerms
from cluster.protocol.models import ignore_progress
from cluster.protocol.snapshot import Replica
from loadtest.fingerprints import SMOL, with_swapped_layers
from loadtest.harness import free_port, serving
from loadtest.tables import print_table
from serve_app.common.bodies import dump
from serve_app.common.host_counts import HostTokenCounter
from serve_app.common.streams import TokenCounter, read_chunks
from serve_app.gateway.tokenizer_pool import TokenizerProcess
from serve_app.health.divergence import ReferenceDelta, evidence_of
from serve_app.health.hidden_checks import GUILTY, read_reference
from serve_app.pipeline.request import GenerationRequest, request_of
from serve_app.routing.upstreams import Upstreams
from serve_app.scheduler.request import ScheduledRequest

_ASKS = ("Explain {} briefly.", "Write a poem about {}.", "List three facts about {}.", "Write Python code about {}.")
_TOPICS = ("gravity", "the Roman empire", "北京")
PROMPTS = [ask.format(topic) for topic in _TOPICS for ask in _ASKS]
TEMPERATURES, TOKENS = (0, 0.8), 16
MODEL = ModelConfig(name="m", source=SMOL)


def chat(prompt: str, **fields: object) -> GenerationRequest:
    body = {"model": "m", "messages": [{"role": "user", "content": prompt}], "max_tokens": TOKENS, **fields}
    return request_of("chat/completions", body)


@contextmanager
def engine(weights: Path | str) -> Iterator[Replica]:
    port, program = free_port(), adapter_for("llamacpp").ensure_installed(Paths.find(), cpu_of("node", True)).path
    flags = f"--host 127.0.0.1 --port {port} --parallel 1 --ctx-size 512 --threads 1 --cache-ram 0 --offline -lv 1"
    with serving([str(program), "--model", str(weights), *flags.split()], port, "/health"):
        yield Replica("m", 1, "llamacpp", "m", url=f"http://127.0.0.1:{port}/v1", context=512, is_provider=True)


async def references(upstreams: Upstreams, replica: Replica) -> dict[str, list[ReferenceDelta]]:
    found = {}
    for prompt in PROMPTS:
        body = dump(chat(prompt, temperature=0, logprobs=True, top_logprobs=20).body_for(replica, ""))
        async with upstreams.post(replica, "chat/completions", body) as answer:
            found[prompt] = await read_reference(answer, replica, ScheduledRequest("", 1, 0))
    return found


async def answered(
    upstreams: Upstreams, replica: Replica, request: GenerationRequest
) -> tuple[TokenCounter, HostTokenCounter]:
    """Counts one answer both by the engine's own word, and as a gateway counts an untrusted host's."""
    own = TokenCounter(request.token_bounds(), replica)
    hosts = HostTokenCounter(request.token_bounds(), replace(replica, host=HostTerms("host")))
    async with upstreams.post(replica, "chat/completions", dump(request.body_for(replica, ""))) as answer:
        async for chunks in read_chunks(answer, replica, own):
            for chunk in chunks:
                hosts.read(orjson.loads(orjson.dumps(chunk)))
                own.read(chunk)
    return own, hosts


async def measure(store: ModelStore, folder: Path) -> None:
    eight_bits = store.fetch(MODEL, ignore_progress, as_gguf=True).path
    hosts: dict[str, Path | str] = {
        "The same model at 32 bits": store.fetch(
            MODEL.model_copy(update={"quantization": "f32"}), ignore_progress, as_gguf=True
        ).path,
        "Two feed-forward matrices swapped": with_swapped_layers(eight_bits, folder / "swapped.gguf", "ffn_down"),
    }
    definition = store.fetch_tokenizer(MODEL)
    assert definition
    upstreams, tokenizer = Upstreams(), TokenizerProcess(partial(asyncio.to_thread, definition.read_bytes))
    with engine(eight_bits) as replica:
        trusted = await references(upstreams, replica)
    counts: dict[str, list[tuple[int, int]]] = defaultdict(list)
    rows = []
    for name, weights in hosts.items():
        with engine(weights) as replica:
            for temperature in TEMPERATURES:
                evidence = [0.0]
                for seed, prompt in enumerate(PROMPTS):
                    request = chat(prompt, temperature=temperature, seed=seed)
                    own, seen = await answered(upstreams, replica, request)
                    found = evidence_of(seen.text, trusted[prompt], MODEL.check_tolerance, is_greedy=not temperature)
                    evidence.append(max(0, evidence[-1] + found))
                    estimated = seen.count()
                    await seen.recount(dump(request.body_for(replica, "")), partial(tokenizer.count_body, salt=""))
                    for way, count in (("without", estimated), ("with", seen.count())):
                        counts[f"Prompts, {way} the tokenizer"].append((count[0], own.count()[0]))
                        counts[f"Answers, {way} the tokenizer"].append((count[1], own.count()[1]))
                rows.append((name, str(temperature), f"{max(evidence):.1f}"))
    print_table(["host", "temperature", f"most evidence in {len(PROMPTS)} answers, of {GUILTY:.1f}"], rows)
    print_table(["counted", "exact", "error of the sum"], [_error_row(*one) for one in sorted(counts.items())])
    tokenizer.task.cancel()
    await asyncio.wait([tokenizer.task])
    await upstreams.close()


def _error_row(name: str, pairs: list[tuple[int, int]]) -> tuple[str, str, str]:
    counted, true = map(sum, zip(*pairs, strict=True))
    return name, f"{sum(one == other for one, other in pairs)} of {len(pairs)}", f"{counted / true - 1:+.1%}"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(measure(ModelStore(Paths.find().models, CacheConfig()), Path(folder)))


if __name__ == "__main__":
    main()
