"""Measures how far the gateway's counts of prompts are from a real tokenizer's count of the whole chat."""

import argparse
import asyncio
import json
import random
from collections.abc import AsyncIterator, Callable
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from tokenizers import Tokenizer

from loadtest.scoring import percentile
from loadtest.tables import print_table, read_lines
from serve_app.common.prompts import PromptCounter
from serve_app.gateway.tokenizer_pool import TokenizerProcess
from serve_app.peers import messages
from serve_app.pipeline.request import request_of

_ROOT = Path(__file__).parents[1]
_TENANTS, _REQUESTS = 10, 20
_SCHEMAS = [one.model_json_schema() for one in BaseModel.__subclasses__() if one.__module__ == messages.__name__]
_Chat = dict[str, Any]
_Draw = Callable[[random.Random], _Chat]


def chat(text: str, rng: random.Random) -> _Chat:
    """Draws 1 to 7 messages of 1,000 to 16,000 characters in all."""
    turns = rng.choice([1, 3, 7])
    size = int(1000 * 16 ** rng.random() / turns)
    pieces = (text[start : start + size] for start in rng.sample(range(len(text) - size), turns))
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": one} for n, one in enumerate(pieces)]}


def chat_with_tools(rng: random.Random) -> _Chat:
    tools = [{"name": one["title"], "parameters": one} for one in rng.sample(_SCHEMAS, rng.randint(3, 8))]
    history: list[_Chat] = [{"role": "user", "content": "Look these up."}]
    for tool in tools[: rng.randint(0, 3)]:
        call = {"name": tool["name"], "arguments": json.dumps({"id": rng.randbytes(8).hex()})}
        history.append({"role": "assistant", "tool_calls": [{"id": "call_1", "type": "function", "function": call}]})
        history.append({"role": "tool", "content": json.dumps(rng.choice(_SCHEMAS), indent=rng.choice([None, 2]))})
    return {"messages": history, "tools": [{"type": "function", "function": tool} for tool in tools]}


def in_template(body: _Chat) -> str:
    """Lays a chat out in ChatML. Like most templates, it writes JSON with spaces, which the gateway does not."""
    turns = [("system", "\n".join(["You are a helpful assistant.", *map(json.dumps, body.get("tools", []))]))]
    for one in body["messages"]:
        calls = (f"<tool_call>\n{json.dumps(call['function'])}\n</tool_call>" for call in one.get("tool_calls", []))
        turns.append((one["role"], one.get("content", "") + "".join(calls)))
    return "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns) + "<|im_start|>assistant\n"


async def rows(path: Path, kinds: dict[str, _Draw]) -> AsyncIterator[list[str]]:
    tokenizer, process = Tokenizer.from_file(str(path)), TokenizerProcess(partial(asyncio.to_thread, path.read_bytes))
    tokenizer.no_truncation()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    async with asyncio.timeout(60):
        while not process.is_ready:
            await asyncio.sleep(0.1)
    for kind, draw in kinds.items():
        rng, counter = random.Random(1), PromptCounter()
        found: dict[str, list[tuple[float, float]]] = {"tokenizer": [], "learned": []}
        for number in range(_TENANTS * _REQUESTS):
            body, tenant = draw(rng), str(number % _TENANTS)
            true = len(tokenizer.encode(in_template(body), add_special_tokens=False))
            prompt = request_of("chat/completions", {"model": "m", **body}).prompt
            counted = await process.count(prompt.text, tenant) if prompt.text else (0, 0)
            for way, features in zip(found, (prompt.features(*counted), prompt.features()), strict=True):
                tokens, error = counter.count(way, tenant, features)
                found[way].append((true / tokens, error))
                counter.learn(way, tenant, features, true)
        for way, results in found.items():
            misses = [abs(1 / ratio - 1) for ratio, _ in results]
            figures = [percentile(misses[:_TENANTS], 50), *(percentile(misses[_TENANTS:], p) for p in (50, 95))]
            figures.append(percentile([error for _, error in results], 50))
            figures.append(sum(ratio > 1 + error for ratio, error in results) / len(results))
            figures.append(sum(ratio < 1 / (1 + error) for ratio, error in results) / len(results))
            yield [kind, way, *(f"{figure:.1%}" for figure in figures)]
    process.task.cancel()


async def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m loadtest.prompt_counts", description=__doc__)
    parser.add_argument("tokenizer", type=Path, help="a tokenizer.json")
    parser.add_argument("texts", type=Path, nargs="*", help="further texts, each of over 16,000 characters")
    arguments = parser.parse_args()
    files = {"English": sorted(_ROOT.glob("docs/*.md")), "code": sorted(_ROOT.glob("cluster/**/*.py"))}
    files |= {path.name: [path] for path in arguments.texts}
    kinds: dict[str, _Draw] = {
        kind: partial(chat, "\n".join(line for path in paths for line in read_lines(path)))
        for kind, paths in files.items()
    }
    heading = ["text", "count", "first", "later, median", "later, p95", "stated error", "true above", "true below"]
    print_table(heading, [row async for row in rows(arguments.tokenizer, kinds | {"tools": chat_with_tools})])


if __name__ == "__main__":
    asyncio.run(main())
