"""Real tokenizers count in real processes. No test waits for the clock, so the deadline is far off unless it is set."""

import asyncio
import os
import shutil
from contextlib import asynccontextmanager

import psutil
import pytest
from tokenizers import Tokenizer

from cluster.common.errors import NotFound
from serve_app.gateway import tokenizer_pool
from serve_app.gateway.tokenizer_pool import TokenizerPool
from serve_app.peers.client import PeerClient
from serve_app.scheduler.node_directory import NodeDirectory
from tests.support.locations import FIXTURES
from tests.support.pools import replica, route
from tests.support.waiting import PATIENCE_S, eventually

PATH = FIXTURES / "conversion/llama-3.tokenizer.json"
TEXT = "A secret: def f(x):\n    return {'速度': x + 1234}  # время\n"


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(tokenizer_pool, "_COUNT_WITHIN_S", PATIENCE_S)
    monkeypatch.setattr(tokenizer_pool, "_RETRY_AFTER_S", 0.01)


def workers():
    living = (child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE)
    return [child for child in living if "tokenizer_worker" in " ".join(child.cmdline())]


class OnePool:
    def __init__(self, path):
        self.peers, self.route = PeerClient(NodeDirectory(None)), route(replica(tokenizer=str(path)))
        self.pool = TokenizerPool(self.peers)
        self.pool.update({"m": self.route})

    async def count(self, text, salt="acme"):
        return await self.pool.count(self.route, text.encode(), salt)

    async def until_ready(self):
        async with asyncio.timeout(PATIENCE_S):
            while not (await self.count("Hi", os.urandom(8).hex()))[1]:
                await asyncio.sleep(0.01)


@asynccontextmanager
async def running(path=PATH, is_ready=True):
    one = OnePool(path)
    try:
        if is_ready:
            await one.until_ready()
        yield one
    finally:
        await one.pool.close()
        await one.peers.close()
    assert workers() == []


@pytest.mark.parametrize("name", ["llama-3", "sentencepiece"])
async def test_a_long_text_is_counted_in_pieces_to_within_a_thousandth(name, tmp_path):
    tokenizer = Tokenizer.from_file(str(PATH.with_name(f"{name}.tokenizer.json")))
    true = len(tokenizer.encode(TEXT * 3000, add_special_tokens=False))
    tokenizer.enable_truncation(128)  # Many models' files ask for this.
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    async with running(tmp_path / "tokenizer.json") as one:
        assert await one.count(TEXT * 3000) == (pytest.approx(true, rel=0.001), 1)


async def test_a_tenants_short_prompt_does_not_wait_for_anothers_long_ones():
    async with running() as one:
        long = [asyncio.create_task(one.count(f"{n}{'.' * n}" + " ".join(map(str, range(50_000))))) for n in range(4)]
        await asyncio.sleep(0)
        assert (await one.count(TEXT, "other"))[1] == 1
        assert not any(task.done() for task in long)
        await asyncio.gather(*long)


async def test_a_worker_that_hangs_costs_only_the_deadline_and_a_tenants_own_earlier_pieces_still_count(monkeypatch):
    earlier = TEXT.encode().hex()[:128] * 128  # These are two whole pieces.
    async with running() as one:
        tokens, _ = await one.count(earlier)
        monkeypatch.setattr(tokenizer_pool, "_COUNT_WITHIN_S", 0.2)
        (worker,) = workers()
        worker.suspend()
        await eventually(lambda: worker.status() == psutil.STATUS_STOPPED)
        assert await one.count(earlier + "b" * len(earlier)) == (tokens, 0.5)
        assert await one.count(earlier, "other") == (0, 0)
        worker.resume()
        monkeypatch.setattr(tokenizer_pool, "_COUNT_WITHIN_S", PATIENCE_S)
        assert await one.count(earlier, "other") == (tokens, 1)  # No answer to a piece that was given up is mixed in.


async def test_a_worker_that_dies_is_started_again_and_no_text_is_logged(monkeypatch, caplog):
    async with running() as one:
        monkeypatch.setattr(tokenizer_pool, "_COUNT_WITHIN_S", 0.2)
        (worker,) = workers()
        worker.kill()
        assert await one.count(TEXT) == (0, 0)
        await one.until_ready()
        assert ("A tokenizer failed" in caplog.text, "secret" in caplog.text) == (True, False)


@pytest.mark.parametrize("content", [None, "{}"], ids=["missing", "damaged"])
async def test_prompts_are_estimated_until_a_bad_file_is_mended(tmp_path, caplog, content):
    path = tmp_path / "tokenizer.json"
    if content:
        path.write_text(content)
    async with running(path, is_ready=False) as one:
        await eventually(lambda: "A tokenizer failed" in caplog.text)
        assert await one.count(TEXT) == (0, 0)
        shutil.copy(PATH, path)
        await one.until_ready()


async def test_a_worker_ends_with_its_models_last_engine_and_their_number_is_bounded(monkeypatch):
    monkeypatch.setattr(tokenizer_pool, "_MOST_TOKENIZERS", 1)
    other = route(replica(tokenizer=str(PATH.with_name("sentencepiece.tokenizer.json"))))
    async with running() as one:
        one.pool.update({"m": one.route, "other": other})
        await one.until_ready()
        assert (await one.pool.count(other, b"Hi", "acme"), len(workers())) == ((0, 0), 1)
        one.pool.update({})
        await eventually(lambda: not workers())
        assert await one.count(TEXT) == (0, 0)


async def test_a_peer_can_read_no_file_but_an_engines_tokenizer():
    async with running(is_ready=False) as one:
        assert await one.pool.read_own(bytes(PATH)) == PATH.read_bytes()
        with pytest.raises(NotFound):
            await one.pool.read_own(__file__.encode())
