"""Two multiplexers on a virtual clock, joined by a link that has a speed and a delay, and may be cut."""

import asyncio
import functools
import random
from contextlib import asynccontextmanager, suppress

import pytest

from cluster.common.units import MIB
from cluster.tunnel.multiplexer import (
    ACK,
    CREDIT,
    DATA,
    END,
    HEADER,
    MESSAGE_BYTES,
    MOST_STREAMS,
    OPEN,
    WINDOW_BYTES,
    ClosedByPeer,
    Multiplexer,
    ProtocolViolation,
)
from tests.simulation.loop import Loop, now_s


def on_virtual_time(test):
    @functools.wraps(test)
    def run(**arguments):
        loop = Loop()
        try:
            loop.run_until_complete(asyncio.wait([task := loop.create_task(test(**arguments))], timeout=3600))
            task.result()
        finally:
            loop.shut_down()
        assert not loop.errors

    return run


class Wire:
    """One end of a link. Like a proxy, it queues whatever it is given."""

    def __init__(self, bytes_per_s=1e9, delay_s=0.01):
        self.bytes_per_s, self.delay_s = bytes_per_s, delay_s
        self.inbox, self.sent, self.other, self.is_cut, self._free_s = asyncio.Queue(), [], None, False, 0

    async def send(self, message):
        self.sent.append(message)
        if self.other and not self.is_cut:
            self._free_s = max(self._free_s, now_s()) + len(message) / self.bytes_per_s
            asyncio.get_running_loop().call_at(self._free_s + self.delay_s, self.other.inbox.put_nowait, message)

    async def receive(self):
        return await self.inbox.get()


async def echo(stream):
    while data := await stream.read():
        await stream.write(data)
    stream.end()


async def read_all(stream):
    return b"".join([data async for data in _parts(stream)])


async def _parts(stream):
    while data := await stream.read():
        yield data


async def exchange(opener, data):
    with opener.open() as stream:
        reading = asyncio.create_task(read_all(stream))
        await stream.write(data)
        stream.end()
        return await reading


@asynccontextmanager
async def joined(serve=echo, **link):
    here, there = Wire(**link), Wire(**link)
    here.other, there.other = there, here
    ends = Multiplexer(here), Multiplexer(there, serve)
    for end, wire in zip(ends, (here, there), strict=True):
        end.wire, end.running = wire, asyncio.create_task(end.run())
    yield ends
    ends[0].close()
    await asyncio.gather(*(end.running for end in ends))


@pytest.mark.parametrize("seed", range(30))
@on_virtual_time
async def test_every_stream_gets_its_own_bytes_in_order_whatever_the_others_do(seed):
    dice = random.Random(seed)

    async def use(opener):
        await asyncio.sleep(dice.random())
        parts = [
            dice.randbytes(dice.choice([0, 1, 100, 4096, 4097, 40_000, 600_000])) for _ in range(dice.randrange(5))
        ]
        leaves_after_s, got = dice.choice([None, None, dice.random()]), bytearray()

        async def write():
            for part in parts:
                await stream.write(part)
                await asyncio.sleep(dice.choice([0, 0.001, 0.1]))
            stream.end()

        with opener.open() as stream, suppress(TimeoutError):
            async with asyncio.timeout(leaves_after_s), asyncio.TaskGroup() as tasks:
                tasks.create_task(write())
                while data := await stream.read(dice.choice([1, 5000, MIB])):
                    got += data
                    assert len(stream._unread) <= WINDOW_BYTES
                    await asyncio.sleep(dice.choice([0, 0, 0, 0.5]))
            assert len(got) == sum(map(len, parts))
        assert b"".join(parts).startswith(got)

    async with joined(bytes_per_s=dice.choice([1e5, 1e7, 1e9]), delay_s=dice.choice([0, 0.01, 0.3])) as ends:
        await asyncio.gather(*(use(ends[0]) for _ in range(dice.randrange(1, 12))))
        await asyncio.sleep(10)
        for end in ends:
            assert not end.running.done()
            assert (end.stream_count, len(end._handlers), end._window.in_flight) == (0, 0, 0)
            assert max(map(len, end.wire.sent)) <= MESSAGE_BYTES


@on_virtual_time
async def test_a_reader_that_stops_holds_up_only_its_own_writer():
    async with joined() as (opener, _):
        writing = asyncio.create_task((stuck := opener.open()).write(bytes(8 * MIB)))
        await asyncio.sleep(30)
        assert not writing.done()
        assert sum(map(len, opener.wire.sent)) < 4 * WINDOW_BYTES
        assert await exchange(opener, bytes(2 * MIB)) == bytes(2 * MIB)
        stuck.reset()
        with pytest.raises(ConnectionResetError):
            await writing


@pytest.mark.parametrize("bytes_per_s", [125_000, 1_250_000, 125_000_000])
@on_virtual_time
async def test_large_bodies_fill_the_link_and_a_small_write_passes_them(bytes_per_s):
    async def count(stream):
        await stream.write(b"%d" % len(await read_all(stream)))
        stream.end()

    async with joined(count, bytes_per_s=bytes_per_s, delay_s=0.03) as (opener, _):
        bodies, slowest_s = asyncio.gather(*(exchange(opener, bytes(8 * MIB)) for _ in range(3))), 0
        while not bodies.done():
            began_s = now_s()
            assert await exchange(opener, b"hi") == b"2"
            slowest_s = max(slowest_s, now_s() - began_s)
        assert slowest_s < 0.8
        assert now_s() < 1 + 1.2 * 24 * MIB / min(bytes_per_s, 15e6)


@on_virtual_time
async def test_the_writes_of_one_turn_share_a_message_and_wait_for_nothing():
    async with joined() as (opener, _):
        streams = [opener.open() for _ in range(100)]
        await asyncio.sleep(0.5)
        opener.wire.sent.clear()
        for stream in streams:
            await stream.write(b"token")
        await asyncio.sleep(0)
        assert list(map(len, opener.wire.sent)) == [100 * (HEADER.size + 5)]


@on_virtual_time
async def test_a_slow_link_with_a_long_delay_is_kept():
    async with joined(bytes_per_s=12_500, delay_s=1) as ends:
        assert await exchange(ends[0], bytes(MIB)) == bytes(MIB)
        await asyncio.sleep(600)
        assert not any(end.running.done() for end in ends)


@on_virtual_time
async def test_a_link_that_loses_one_direction_ends_at_both_ends():
    async with joined() as (opener, server):
        reading = asyncio.create_task(opener.open().read())
        await asyncio.sleep(10)
        server.wire.is_cut = True
        with pytest.raises(ConnectionResetError, match="fallen silent"):
            await reading
        assert 14 < now_s() <= 16
        await server.running
        assert now_s() <= 22
        with pytest.raises(ConnectionRefusedError):
            opener.open()


@on_virtual_time
async def test_a_reset_cancels_the_handler():
    cancelled = asyncio.Event()

    async def wait(stream):
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    async with joined(wait) as (opener, _):
        with opener.open():
            await asyncio.sleep(1)
        await cancelled.wait()
        assert now_s() < 1.1


@on_virtual_time
async def test_a_handler_that_breaks_off_is_no_clean_end_and_its_bytes_come_first():
    async with joined(lambda stream: stream.write(b"half")) as (opener, _):
        stream = opener.open()
        await asyncio.sleep(1)
        assert await stream.read() == b"half"
        with pytest.raises(ConnectionResetError):
            await stream.read()


@on_virtual_time
async def test_a_paused_stream_wakes_its_reader_once():
    async with joined() as (opener, _):
        reading = asyncio.create_task((stream := opener.open()).read())
        stream.pause_reading()
        for token in (b"a", b"b"):
            await stream.write(token)
            await asyncio.sleep(0.1)
        stream.resume_reading()
        assert await reading == b"ab"


@on_virtual_time
async def test_the_reason_for_closing_reaches_the_peer():
    async with joined() as (opener, server):
        opener.close(b"revoked")
        assert isinstance(ending := await server.running, ClosedByPeer)
        assert ending.reason == b"revoked"


@on_virtual_time
async def test_streams_are_bounded():
    async with joined() as (opener, _):
        streams = [opener.open() for _ in range(MOST_STREAMS)]
        with pytest.raises(ConnectionRefusedError):
            opener.open()
        streams[0].reset()
        assert await exchange(opener, b"hi") == b"hi"


@on_virtual_time
async def test_an_end_that_writes_as_fast_as_it_can_is_never_taken_for_a_flood():
    async with joined(read_all) as (opener, server):
        stream = opener.open()
        for _ in range(30_000):
            await stream.write(b"x")
            await asyncio.sleep(0.0005)
        assert not server.running.done()


def frame(kind, number=1, data=b"", count=0):
    return HEADER.pack(kind, number, count or len(data)) + data


HOSTILE = {
    "half a header": [b"\x01"],
    "half its data": [frame(DATA, count=10)],
    "an unknown kind": [frame(99)],
    "too long a message": [frame(DATA, data=bytes(MESSAGE_BYTES))],
    "more than the window": [frame(DATA, data=bytes(16_384))] * 33,
    "data after the end": [frame(END), frame(DATA, data=b"x")],
    "credit that is not due": [frame(CREDIT, count=1)],
    "an acknowledgement of nothing": [frame(ACK, count=1)],
    "a stream of its own": [frame(OPEN, 2)],
    "a flood of messages": [b""] * 11_000,
    "a flood of frames": [frame(ACK) * 3600] * 300,
}


@pytest.mark.parametrize("case", HOSTILE)
@on_virtual_time
async def test_a_hostile_peer_is_cut_off(case):
    (opener := Multiplexer(wire := Wire())).open()
    for message in HOSTILE[case]:
        wire.inbox.put_nowait(message)
    assert isinstance(await opener.run(), ProtocolViolation)
    assert opener.stream_count == 0


@pytest.mark.parametrize("seed", range(20))
@on_virtual_time
async def test_random_frames_end_the_connection_and_nothing_else(seed, caplog):
    dice, server = random.Random(seed), Multiplexer(wire := Wire(), echo)
    for _ in range(50):
        kind = dice.choices(range(8), [10, 30, 5, 5, 1, 1, 0.2, 0.2])[0]
        wire.inbox.put_nowait(frame(kind, dice.randrange(40), dice.randbytes(dice.randrange(9) * (kind == DATA))))
    assert isinstance(await server.run(), ConnectionError)
    assert not (server.stream_count or caplog.records)
