"""The embedder's command line and server. `python -m cluster.engines.embedder --help` lists its options."""

import argparse
import asyncio
from pathlib import Path

import orjson
from aiohttp import web

from cluster.engines.embedder.batcher import Batcher
from cluster.engines.embedder.encoder import Encoder
from cluster.engines.serving import embeddings_answer, embeddings_input, listen, refusal


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="embedder", usage="%(prog)s [options]", allow_abbrev=False)
    parser.add_argument("--uds", required=True, help="listen on this unix socket")
    parser.add_argument("--folder", type=Path, required=True, help="holds tokenizer.json")
    parser.add_argument("--graph", type=Path, required=True, help="the .onnx file")
    parser.add_argument("--served-model-name", required=True)
    parser.add_argument("--max-model-len", type=int, required=True)
    parser.add_argument("--threads", type=int, default=0, help="0 is one for each core")
    return parser.parse_args()


async def serve(options: argparse.Namespace) -> None:
    encoder = Encoder(options.folder, options.graph, options.max_model_len, options.threads)
    size = encoder.embed(encoder.token_ids(["A graph that cannot embed this fails the start."])).shape[1]
    batcher = Batcher(encoder.embed)

    async def embeddings(request: web.Request) -> web.StreamResponse:
        body = orjson.loads(await request.read())
        try:
            if body.get("dimensions", size) != size:
                raise ValueError(f"This model's vectors have {size} dimensions. Leave dimensions out.")
            ids = await asyncio.to_thread(encoder.token_ids, embeddings_input(body))
        except ValueError as error:
            return refusal(400, str(error))
        response = web.StreamResponse(headers={"content-type": "application/json"})
        await response.prepare(request)
        embedding, seen = asyncio.create_task(batcher.embed(ids)), batcher.batches_done
        try:
            while not (await asyncio.wait([embedding], timeout=0.5))[0]:
                if seen != (seen := batcher.batches_done):
                    await response.write(b" ")  # JSON ignores a space, and the gateway sees that this is no stall.
        finally:
            embedding.cancel()
        await response.write_eof(embeddings_answer(body, embedding.result(), sum(map(len, ids))))
        return response

    await listen([web.post("/v1/embeddings", embeddings)], options.served_model_name, uds=options.uds)
    await batcher.run_forever()


if __name__ == "__main__":
    asyncio.run(serve(parse()))
