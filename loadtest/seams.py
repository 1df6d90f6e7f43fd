"""Measures how often a real engine gives the same answer at temperature 0 when it is interrupted and continued.

For comparison it also repeats each request without an interruption. Run it with `python -m loadtest.seams`.
"""

import argparse
import asyncio
from itertools import product

import psutil
import uvloop

from loadtest.flood.curves import LLAMACPP
from loadtest.harness import Slotbook, slotbook
from loadtest.load_client import LoadClient
from loadtest.scoring import StreamResult

_TASKS = ("Explain", "Write a poem about", "Tell a story about", "List some facts about", "Describe to a child")
_TOPICS = (
    *("the tides", "a lighthouse", "bread", "the planet Mars", "chess"),
    *("a café in Zürich", "bees", "the printing press", "winter", "prime numbers"),
)
_TOKENS, _KILL_AFTER_TOKENS = 40, 10
_ENGINES = {
    "llamacpp": {},
    "llamacpp-f32": {"quantization": "f32", "kv_cache_dtype": "f32", "engine_args": "-fa off"},
    "vllm": {"engine": "vllm", "engine_args": "--dtype float32 --enforce-eager"},
}


async def _answers(server: Slotbook, prompts: list[str], *, interrupted: bool) -> list[StreamResult]:
    """Sends all prompts at once, so that one kill interrupts them all. An engine restarts only five times in 2 min."""
    fields = {"max_tokens": _TOKENS, "temperature": 0, "ignore_eos": True}
    async with LoadClient(server.target("m")) as sender:
        answers = asyncio.gather(
            *(sender.stream({"messages": [{"role": "user", "content": p}], **fields}) for p in prompts)
        )
        if interrupted:
            engine = psutil.Process(server.engines()[0]["pid"])
            while sender.tokens < _KILL_AFTER_TOKENS * len(prompts):
                await asyncio.sleep(0.01)
            engine.kill()
        return await answers


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m loadtest.seams", description=__doc__)
    parser.add_argument("--engine", choices=_ENGINES, default="llamacpp", help="vllm must be on the PATH")
    parser.add_argument("--rounds", type=int, choices=range(1, 6), default=5, help="of ten answers")
    options = parser.parse_args()
    model = LLAMACPP.config() | {"name": "m", "slots": len(_TOPICS), "context": 512} | _ENGINES[options.engine]
    prompts = [f"{task} {topic}." for task, topic in product(_TASKS[: options.rounds], _TOPICS)]
    first: list[StreamResult] = []
    repeated: list[StreamResult] = []
    continued: list[StreamResult] = []
    with slotbook({"models": [model], "gateway": {"resume_timeout": "5m"}}) as server:
        for start in range(0, len(prompts), len(_TOPICS)):
            for answers in (first, repeated, continued):
                some = prompts[start : start + len(_TOPICS)]
                answers += uvloop.run(_answers(server, some, interrupted=answers is continued))

    for name, answers in (("Plain repeats", repeated), ("Interrupted", continued)):
        same = sum("".join(one.texts) == "".join(other.texts) for one, other in zip(first, answers, strict=True))
        whole = sum(not result.error and result.tokens == _TOKENS for result in answers)
        paused = sum(result.was_paused for result in answers)
        print(f"{name}: {same} of {len(first)} equal the first answer; {whole} are whole, {paused} were paused")


if __name__ == "__main__":
    main()
