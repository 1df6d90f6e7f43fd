"""The embedder's command line and server. `python -m cluster.engines.embedder --help` lists its options."""

import argparse
import asyncio
from pathlib import Path

import numpy as np
import orjson
from aiohttp import web

from cluster.common.chunks import Json
from cluster.engines.embedder.batcher import Batcher
from cluster.engines.embedder.encoder import Encoder
from cluster.engines.embedder.tokenizer import Tokenized, Tokenizer
from cluster.engines.serving import embeddings_answer, embeddings_input, listen, refusal, rerank_answer


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="embedder", usage="%(prog)s [options]", allow_abbrev=False)
    parser.add_argument("--uds", required=True, help="listen on this unix socket")
    parser.add_argument("--folder", type=Path, required=True, help="holds tokenizer.json")
    parser.add_argument("--graph", type=Path, required=True, help="the .onnx file")
    parser.add_argument("--served-model-name", required=True)
    parser.add_argument("--task", choices=["embed", "rerank"], default="embed")
    parser.add_argument("--max-model-len", type=int, required=True)
    parser.add_argument("--threads", type=int, default=0, help="0 is one for each core")
    return parser.parse_args()


async def serve(options: argparse.Namespace) -> None:
    tokenizer = Tokenizer(options.folder, options.max_model_len)
    encoder = Encoder(options.folder, options.graph, options.threads)
    reranks = options.task == "rerank"
    model = encoder.score if reranks else encoder.embed
    (example,) = model(tokenizer.texts(["A graph that cannot read this fails the start."]).inputs)
    batcher = Batcher(model)

    def tokenize(body: Json) -> Tokenized:
        if reranks:
            return tokenizer.pairs(body["query"], body["documents"], body.get("max_tokens_per_doc") or None)
        if body.get("dimensions") not in (None, size := np.size(example)):
            raise ValueError(f"This model's vectors have {size} dimensions. Leave dimensions out.")
        return tokenizer.texts(embeddings_input(body))

    async def answer(request: web.Request) -> web.StreamResponse:
        body = orjson.loads(await request.read())
        try:
            inputs, truncated = await asyncio.to_thread(tokenize, body)
        except ValueError as error:
            return refusal(400, str(error))
        response = web.StreamResponse(headers={"content-type": "application/json"})
        await response.prepare(request)
        running, seen = asyncio.create_task(batcher.run(inputs)), batcher.batches_done
        try:
            while not (await asyncio.wait([running], timeout=0.5))[0]:
                if seen != (seen := batcher.batches_done):
                    await response.write(b" ")  # JSON ignores a space, and the gateway sees that this is no stall.
        finally:
            running.cancel()
        encode = rerank_answer if reranks else embeddings_answer
        await response.write_eof(encode(body, running.result(), sum(map(len, inputs)), truncated=truncated))
        return response

    route = web.post("/v1/rerank" if reranks else "/v1/embeddings", answer)
    await listen([route], options.served_model_name, uds=options.uds)
    await batcher.run_forever()


if __name__ == "__main__":
    asyncio.run(serve(parse()))
