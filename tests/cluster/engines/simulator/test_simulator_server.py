import asyncio
from contextlib import asynccontextmanager

import orjson
import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer
from prometheus_client.parser import text_string_to_metric_families

from cluster.engines.simulator import stepper as stepper_module
from cluster.engines.simulator.batch import RunningBatch, Sequence, Settings
from cluster.engines.simulator.costs import LinearCosts
from cluster.engines.simulator.options import new_batch, parse
from cluster.engines.simulator.server import Simulator
from cluster.engines.simulator.stepper import Stepper
from tests.support.waiting import PATIENCE_S


@asynccontextmanager
async def simulator(flags=""):
    options = parse(f"--port=1 --max-model-len=128 --step-ms=0 --sequence-ms=0 --prefill-ms=0 {flags}".split())
    stepper, application = Stepper(new_batch(options)), web.Application()
    application.add_routes(Simulator("m", 128, "", stepper, options.enable_prompt_tokens_details).routes())
    stepping = asyncio.create_task(stepper.step_forever())
    async with TestClient(TestServer(application, host="127.0.0.1")) as client:
        yield client
    stepping.cancel()


async def chat(client, messages, **fields):
    response = await client.post("/v1/chat/completions", json={"model": "m", "messages": messages, **fields})
    return orjson.loads(await response.read())


def user(word, count):
    return {"role": "user", "content": f"{word} " * count}


async def samples(client):
    families = text_string_to_metric_families(await (await client.get("/metrics")).text())
    return {sample.name: sample for family in families for sample in family.samples}


async def test_the_next_turn_finds_the_prompt_and_the_answer_cached_under_the_same_salt():
    async with simulator("--enable-prompt-tokens-details") as client:
        first = await chat(client, [user("a", 20)], max_tokens=30, cache_salt="x")
        turns = [user("a", 20), first["choices"][0]["message"], user("b", 20)]
        later = [await chat(client, turns, cache_salt=salt) for salt in "yx"]
        assert [one["usage"]["prompt_tokens_details"]["cached_tokens"] for one in (first, *later)] == [0, 0, 48]
        found = await samples(client)
    assert found["vllm:prefix_cache_hits_total"].value == 48
    assert found["vllm:prefix_cache_queries_total"].value == 22 + 2 * 74
    assert found["vllm:kv_cache_usage_perc"].value == 0
    assert found["vllm:cache_config_info"].labels.items() >= {("block_size", "16"), ("num_gpu_blocks", "33")}


async def test_cached_tokens_are_reported_only_with_the_flag():
    async with simulator() as client:
        assert "prompt_tokens_details" not in (await chat(client, [user("a", 20)]))["usage"]


async def test_preemption_leaves_the_answers_unchanged():
    results = []
    for blocks in (100, 9):
        async with simulator(f"--num-gpu-blocks-override={blocks}") as client:
            answer = await chat(client, [user("a", 20)], max_tokens=80, n=3)
            results.append((answer["choices"], (await samples(client))["vllm:num_preemptions_total"].value > 0))
    assert results == [(results[0][0], False), (results[0][0], True)]


async def until_gauge(client, name, value):
    async with asyncio.timeout(PATIENCE_S):
        while (await samples(client))[f"vllm:{name}"].value != value:
            await asyncio.sleep(0.005)


@pytest.mark.parametrize("stream", [False, True])
async def test_closing_the_connection_aborts_a_prompt_that_is_being_read(stream):
    async with simulator("--max-num-batched-tokens=32 --step-ms=1e9") as client:
        request = asyncio.create_task(chat(client, [user("a", 100)], stream=stream))
        await until_gauge(client, "kv_cache_usage_perc", 2 / 32)
        request.cancel()
        await until_gauge(client, "num_requests_running", 0)
        found = await samples(client)
    assert (found["vllm:kv_cache_usage_perc"].value, found["vllm:generation_tokens_total"].value) == (0, 0)


async def test_a_request_s_priority_reaches_the_batch(monkeypatch):
    priorities, add = [], RunningBatch.add
    monkeypatch.setattr(RunningBatch, "add", lambda batch, one: (priorities.append(one.priority), add(batch, one)))
    async with simulator("--scheduling-policy=priority") as client:
        for fields in ({"priority": 2}, {}, {"priority": -1}):
            await chat(client, [user("a", 1)], **fields)
    assert priorities == [2, 0, -1]


class LateLoop:
    """Stands in for asyncio in the stepper, with a clock on which the first sleep ends late."""

    Event = asyncio.Event

    def __init__(self, late_s, on_waking):
        self.now_s, self._late_s, self._on_waking = 100.0, late_s, on_waking

    def get_running_loop(self):
        return self

    def time(self):
        return self.now_s

    async def sleep(self, seconds):
        self.now_s += max(0, seconds) + self._late_s
        if self._late_s:
            self._late_s = 0
            self._on_waking()


@pytest.mark.parametrize(("late_s", "stream_ends_s", "newcomer_ends_s"), [(0.095, 101, 100.12), (5.0, 105.75, 105.02)])
async def test_a_late_loop_slows_no_stream_and_serves_no_request_early(
    monkeypatch, late_s, stream_ends_s, newcomer_ends_s
):
    stepper, ends = Stepper(RunningBatch(Settings(4), LinearCosts(0.01, 0, 0))), {}
    loop = LateLoop(late_s, lambda: stepper.add(Sequence(1, 1, lambda: ends.update(newcomer=loop.now_s))))
    monkeypatch.setattr(stepper_module, "asyncio", loop)
    stepper.add(Sequence(1, 100, lambda: ends.update(stream=loop.now_s)))
    stepping = asyncio.create_task(stepper.step_forever())
    await asyncio.sleep(0)
    stepping.cancel()
    assert ends["stream"] == pytest.approx(stream_ends_s, abs=0.001)
    assert newcomer_ends_s - 0.001 <= ends["newcomer"] <= newcomer_ends_s + 0.011
