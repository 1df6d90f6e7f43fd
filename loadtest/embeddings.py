"""Measures embedding throughput through the gateway, and that of ONNX Runtime in this process on the same texts.

Run it with `python -m loadtest.embeddings`. It fetches all-MiniLM-L6-v2 if that is not in the cache.
"""

import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from cluster.common.paths import Paths
from cluster.config.models import ModelConfig
from cluster.config.schema import CacheConfig
from cluster.engines.embedder.encoder import Encoder
from cluster.engines.embedder.tokenizer import Tokenizer
from cluster.models.store import ModelStore
from cluster.protocol.models import ignore_progress
from loadtest.harness import client, slotbook

MODEL = {"name": "minilm", "source": "Xenova/all-MiniLM-L6-v2", "task": "embed"}
ROUNDS, REQUESTS, TEXTS_EACH, AT_ONCE = 5, 16, 32, 4
WORDS = ("the", "river", "runs", "past", "an", "old", "mill", "and", "every", "team", "books", "its", "time")


def texts_per_s(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return REQUESTS * TEXTS_EACH / (time.perf_counter() - began)


def main() -> None:
    rng = random.Random(0)
    # All texts have the same length, so that neither side gains by how it pads.
    batches = [[" ".join(rng.choices(WORDS, k=62)) for _ in range(TEXTS_EACH)] for _ in range(REQUESTS)]
    weights = ModelStore(Paths.find().models, CacheConfig()).fetch(
        ModelConfig.model_validate(MODEL), ignore_progress, as_gguf=False
    )
    tokenizer, encoder = Tokenizer(weights.folder, 512), Encoder(weights.folder, weights.path)
    # This session has ONNX Runtime's own defaults, not Slotbook's.
    encoder.session = type(encoder.session)(weights.path)

    with (
        slotbook({"models": [MODEL]}) as server,
        client(server.url, server.key) as tenant,
        ThreadPoolExecutor(AT_ONCE) as pool,
    ):

        def send(texts: list[str]) -> None:
            # The openai client asks for base64 too.
            body = {"model": "minilm", "input": texts, "encoding_format": "base64"}
            tenant.post("/embeddings", json=body).raise_for_status().json()

        rounds = []
        for _ in range(ROUNDS + 1):  # The two take turns, and the first round only warms up.
            direct = texts_per_s(lambda: [encoder.embed(tokenizer.texts(texts).inputs) for texts in batches])
            rounds.append((direct, texts_per_s(lambda: list(pool.map(send, batches)))))
    direct, through = (statistics.median(column) for column in zip(*rounds[1:], strict=True))
    print(f"in process: {direct:.0f} texts/s; through Slotbook: {through:.0f} texts/s; ratio {through / direct:.2f}")


if __name__ == "__main__":
    main()
