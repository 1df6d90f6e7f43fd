import asyncio
import re
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import replace

import pytest

from cluster.protocol.snapshot import Replica
from serve_app.common.replica_errors import CONNECTION_ERRORS, UNSENT_ERRORS
from serve_app.routing.upstreams import CancelHandle, ReadBatcher, Upstreams
from tests.support.waiting import PATIENCE_S, eventually

STREAM = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n1\r\na\r\n"
WHOLE = b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\na"


class Engine:
    """Answers each request on its socket with the next of `answers`, and keeps its connections open."""

    def __init__(self, paths, answers):
        paths.run.mkdir()
        self.replica = Replica("e", 1, "vllm", "m", url="http://e/v1", socket=str(paths.run / "e.sock"))
        self.upstreams, self.answers, self.writers, self.bodies, self.closed = Upstreams(), list(answers), [], [], 0

    def post(self, body=b"{}", **changes):
        return self.upstreams.post(replace(self.replica, **changes), "completions", body)

    async def ask(self, body=b"{}", **changes):
        async with self.post(body, **changes) as answer:
            return await whole(answer)

    async def serve(self, reader, writer):
        self.writers.append(writer)
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while head := await reader.readuntil(b"\r\n\r\n"):
                self.bodies.append(await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1])))
                writer.write(self.answers.pop(0))
        self.closed += 1
        writer.close()


@asynccontextmanager
async def engine_that_says(paths, *answers):
    engine = Engine(paths, answers)
    async with asyncio.timeout(PATIENCE_S), await asyncio.start_unix_server(engine.serve, engine.replica.socket):
        yield engine
        await engine.upstreams.close()
        await eventually(lambda: engine.closed == len(engine.writers))


async def whole(answer):
    parts = []
    while part := await answer.read():
        parts.append(part)
    return b"".join(parts)


async def test_a_waiting_reader_gets_only_what_its_shortcut_leaves_or_raises(paths):
    def shortcut(data):
        offered.append(data)
        if data == b"!":
            raise KeyError
        return data.lstrip(b"b")

    async with engine_that_says(paths, STREAM) as engine, engine.post() as answer:
        assert await answer.read() == b"a"
        offered, answer.shortcut = [], shortcut
        reading = asyncio.ensure_future(answer.read())
        await asyncio.sleep(0)
        engine.writers[0].write(b"1\r\nb\r\n")
        await eventually(lambda: offered)
        engine.writers[0].write(b"2\r\nbc\r\n")
        assert await reading == b"c"
        engine.writers[0].write(b"1\r\n!\r\n")
        with pytest.raises(KeyError):
            await answer.read()
        engine.writers[0].write(b"1\r\nb\r\n0\r\n\r\n")
        assert await answer.read() == b""
        assert offered == [b"b", b"bc", b"!", b"b"]


async def test_a_reader_hears_of_an_engines_death_after_its_last_bytes_even_if_a_snapshot_told_of_it_first(paths):
    async with engine_that_says(paths, STREAM) as engine, engine.post() as answer:
        await engine.upstreams.keep_only([])
        engine.writers[0].close()
        await eventually(answer.transport.is_closing)
        assert await answer.read() == b"a"
        with pytest.raises(CONNECTION_ERRORS):
            await answer.read()


async def test_a_request_to_an_engine_that_has_gone_is_known_not_to_have_been_sent(paths):
    with pytest.raises(UNSENT_ERRORS):
        await Engine(paths, []).ask()


@pytest.mark.parametrize(
    ("first", "dialect", "connections"),
    [
        (WHOLE, "vllm", 1),
        (STREAM + b"0\r\n\r\n", "vllm", 1),
        (WHOLE, "llamacpp", 2),
        (WHOLE.replace(b"OK", b"OK\r\nconnection: close"), "vllm", 2),
        (STREAM, "vllm", 2),
        (WHOLE + WHOLE, "vllm", 2),
        (WHOLE + b"more", "vllm", 2),
    ],
)
async def test_a_connection_is_used_again_only_after_a_whole_answer_of_which_the_next_gets_nothing(
    paths, first, dialect, connections
):
    async with engine_that_says(paths, first, WHOLE[:-1] + b"b") as engine:
        async with engine.post(dialect=dialect):
            pass
        assert (await engine.ask(dialect=dialect), len(engine.writers)) == (b"b", connections)


async def test_a_connection_that_has_long_been_idle_is_not_used_again(paths, monkeypatch):
    async with engine_that_says(paths, WHOLE, WHOLE) as engine:
        await engine.ask()
        monkeypatch.setattr("serve_app.routing.upstreams.KEEP_ALIVE_S", 0)
        assert (await engine.ask(), len(engine.writers)) == (b"a", 2)


async def test_a_burst_of_requests_waits_for_an_engines_backlog(paths):
    async with engine_that_says(paths, *[WHOLE] * 300) as engine:  # The backlog holds 100.
        assert await asyncio.gather(*(engine.ask() for _ in range(300))) == [b"a"] * 300


async def test_an_answer_that_is_not_http_is_a_connection_error(paths):
    async with engine_that_says(paths, b"nonsense\r\n\r\n") as engine:
        with pytest.raises(CONNECTION_ERRORS):
            await engine.ask()


async def test_large_bodies_pass_whole_and_an_answer_that_is_not_read_stays_with_its_engine(paths):
    large = bytes(range(256)) * 32_768
    said = b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(large), large)
    async with engine_that_says(paths, said) as engine, engine.post(large) as answer:
        await eventually(lambda: not answer.transport.is_reading())
        assert engine.writers[0].transport.get_write_buffer_size() > len(large) // 2
        assert (await whole(answer), engine.bodies) == (large, [large])


@pytest.mark.parametrize("ending", [b"0\r\n\r\n", b""])
async def test_an_answer_that_is_read_in_batches_stays_paused_while_it_flows_and_reaches_its_end(paths, ending):
    def shortcut(data):
        taken.append((data, answer.transport.is_reading()))
        if len(taken) < 4:
            engine.writers[0].write(b"1\r\nb\r\n1\r\nc\r\n")
        else:
            engine.writers[0].write(ending)
            engine.writers[0].close()
        batcher.pause(answer, 0.001)
        return b""

    async with engine_that_says(paths, STREAM) as engine, engine.post() as answer:
        assert await answer.read() == b"a"
        taken, batcher, answer.shortcut = [], ReadBatcher(), shortcut
        engine.writers[0].write(b"1\r\nb\r\n")
        with nullcontext() if ending else pytest.raises(CONNECTION_ERRORS):
            assert await answer.read() == b""
        assert taken[:4] == [(b"b", True), *[(b"bc", False)] * 3]


async def test_an_abort_closes_its_own_request_even_while_paused_and_never_a_later_one(paths):
    ended, running = CancelHandle(), CancelHandle()
    async with engine_that_says(paths, WHOLE, STREAM) as engine:
        async with ended.attach(engine.post()):
            pass
        async with running.attach(engine.post()) as answer:
            ended.abort()
            assert not answer.transport.is_closing()
            ReadBatcher().pause(answer, PATIENCE_S)
            running.abort()
            with pytest.raises(CONNECTION_ERRORS):
                await answer.read()
            await eventually(lambda: engine.closed)


@pytest.mark.parametrize(
    ("answer", "share"),
    [
        (b"HTTP/1.1 200 OK\r\n\r\nvllm:kv_cache_usage_perc 0.5", 0.5),
        (b"HTTP/1.1 404 Not Found\r\n\r\nvllm:kv_cache_usage_perc 0.5", None),
        (b"HTTP/1.1 200 OK\r\ncontent-length: 99\r\n\r\nvllm:kv_cache_usage_perc 0.5", None),
        (b"nonsense", None),
    ],
)
async def test_a_providers_kv_use_is_taken_only_from_a_whole_answer(answer, share):
    async def respond(reader, writer):
        asked.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(answer)
        writer.close()

    asked, upstreams = [], Upstreams()
    async with await asyncio.start_server(respond, "127.0.0.1") as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
        assert (await upstreams.read_kv(Replica("p", 1, "openai", "m", url=url))).used_share == share
        await upstreams.close()
    assert asked[0].startswith(b"GET /metrics ")
