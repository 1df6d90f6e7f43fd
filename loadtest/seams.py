"""How often a real engine answers the same at temperature 0 when it is interrupted, and when it is only asked again."""

import argparse
import asyncio
from itertools import product

import psutil
import uvloop

from loadtest.caller import Caller
from loadtest.flood.curves import LLAMACPP
from loadtest.harness import Slotbook, slotbook
from loadtest.scoring import Heard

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


async def _answers(server: Slotbook, prompts: list[str], *, interrupted: bool) -> list[Heard]:
    """All at once, since an engine has only five restarts in two minutes."""
    fields = {"max_tokens": _TOKENS, "temperature": 0, "ignore_eos": True}
    async with Caller(server.target("m")) as caller:
        answers = asyncio.gather(
            *(caller.stream({"messages": [{"role": "user", "content": p}], **fields}) for p in prompts)
        )
        if interrupted:
            engine = psutil.Process(server.engines()[0]["pid"])
            while caller.tokens < _KILL_AFTER_TOKENS * len(prompts):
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
    first: list[Heard] = []
    repeated: list[Heard] = []
    continued: list[Heard] = []
    with slotbook({"models": [model], "gateway": {"resume_timeout": "5m"}}) as server:
        for start in range(0, len(prompts), len(_TOPICS)):
            for answers in (first, repeated, continued):
                some = prompts[start : start + len(_TOPICS)]
                answers += uvloop.run(_answers(server, some, interrupted=answers is continued))

    for name, answers in (("Plain repeats", repeated), ("Interrupted", continued)):
        same = sum("".join(one.texts) == "".join(other.texts) for one, other in zip(first, answers, strict=True))
        whole = sum(not heard.error and heard.tokens == _TOKENS for heard in answers)
        paused = sum(heard.was_paused for heard in answers)
        print(f"{name}: {same} of {len(first)} equal the first answer; {whole} are whole, {paused} were paused")


if __name__ == "__main__":
    main()
