"""Carries many streams of bytes over one channel of messages. One end opens the streams, and the other serves them.

A message holds the frames that were written since the last. Each stream has a window of its own, so a slow reader
stalls no other. Large writes also wait for the connection's window, and small ones pass them.
"""

import asyncio
import itertools
import logging
import struct
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Protocol

from cluster.common.units import MIB
from cluster.tunnel.limits import CongestionWindow, MessageRate

logger = logging.getLogger(__name__)

MESSAGE_BYTES = 32 * 1024
"""No message is longer, so that even on a link of 100 kbit/s one arrives before the peer is taken for dead."""
WINDOW_BYTES = 512 * 1024
PING_EVERY_S = 1.5
SILENT_PINGS = 4
"""Pings are counted, not timed, so that a process which was paused does not blame its peer."""
MOST_STREAMS = 8192

HEADER = struct.Struct("!BII")
"""A frame begins with its kind, its stream, and a number: the size of what follows, or the bytes that it counts."""
OPEN, DATA, END, RESET, CREDIT, ACK, CLOSE = range(7)
_FRAME_BYTES = MESSAGE_BYTES // 2 - HEADER.size
_SMALL_BYTES = 4096
_MOST_UNSENT_BYTES = 64 * MIB
_CLOSE_WITHIN_S = 1


class Channel(Protocol):
    """Delivers messages whole and in order. Both methods raise ConnectionError once it has closed."""

    async def send(self, message: bytes) -> None: ...

    async def receive(self) -> bytes: ...


class ClosedByPeer(ConnectionError):
    def __init__(self, reason: bytes) -> None:
        super().__init__("The other end has closed the connection.")
        self.reason = reason


class ProtocolViolation(ConnectionError):
    """The peer has sent what no honest one would."""


class Stream:
    """Carries bytes both ways, for one reader and one writer. Leaving it as a context resets it, unless it is over."""

    def __init__(self, multiplexer: "Multiplexer", number: int) -> None:
        self._multiplexer, self._number = multiplexer, number
        self._unread = bytearray()
        self._may_send = self._may_receive = WINDOW_BYTES
        self._readable, self._writable = asyncio.Event(), asyncio.Event()
        self._is_paused = self._has_sent_end = False
        self._error: ConnectionError | None = None
        self._serving: asyncio.Task[None] | None = None
        self.is_whole = False
        """All that the peer will send has arrived."""

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *_: object) -> None:
        self.reset()

    async def read(self, most: int = WINDOW_BYTES) -> bytes:
        """Returns the next bytes, or none at the end. A reset is raised only after the bytes that came before it."""
        while not (self._unread or self.is_whole):
            self._require_open()
            self._readable.clear()
            await self._readable.wait()
        data = bytes(self._unread[:most])
        del self._unread[:most]
        if (freed := WINDOW_BYTES - self._may_receive - len(self._unread)) >= WINDOW_BYTES // 4 and not self._error:
            self._may_receive += freed
            self._multiplexer._put(CREDIT, self._number, count=freed)
        return data

    async def read_exactly(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            if not (part := await self.read(size - len(data))):
                raise ConnectionResetError("The stream ended early.")
            data += part
        return bytes(data)

    async def write(self, data: bytes) -> None:
        """Returns once the peer's window has had room for all the data."""
        sent = 0
        while sent < len(data):
            while not (self._may_send or self._error):
                self._writable.clear()
                await self._writable.wait()
            if len(data) > _SMALL_BYTES:
                await self._multiplexer._wait_for_room()
            self._require_open()
            part = data[sent : sent + min(self._may_send, _FRAME_BYTES)]
            self._multiplexer._put(DATA, self._number, part)
            self._may_send -= len(part)
            sent += len(part)

    def end(self) -> None:
        """Tells the peer that nothing more will be written."""
        if not (self._error or self._has_sent_end):
            self._has_sent_end = True
            self._multiplexer._put(END, self._number)

    def reset(self) -> None:
        """Frees the stream at both ends. Whoever still reads or writes it gets an error."""
        if not (self._error or (self.is_whole and self._has_sent_end)):
            self._multiplexer._put(RESET, self._number)
        self._fail(ConnectionResetError("The stream was reset."))

    # With these, a stream can be paused as a transport is. Its window bounds what arrives meanwhile.

    def is_reading(self) -> bool:
        return not (self._is_paused or self.is_whole)

    def is_closing(self) -> bool:
        return self._error is not None

    def pause_reading(self) -> None:
        self._is_paused = True

    def resume_reading(self) -> None:
        self._is_paused = False
        self._readable.set()

    def _receive(self, kind: int, count: int, data: bytes) -> None:
        if kind == DATA and count <= self._may_receive and not self.is_whole:
            self._may_receive -= count
            self._unread += data
            if not self._is_paused:
                self._readable.set()
        elif kind == END:
            self.is_whole = True
            self._readable.set()
        elif kind == CREDIT and self._may_send + count <= WINDOW_BYTES:
            self._may_send += count
            self._writable.set()
        elif kind == RESET:
            self._fail(ConnectionResetError("The other end has reset the stream."))
        else:
            raise ProtocolViolation("The other end has overrun a stream.")

    def _fail(self, error: ConnectionError) -> None:
        if self._multiplexer._streams.pop(self._number, None):
            self._error = error
            self._readable.set()
            self._writable.set()
            if self._serving and self._serving is not asyncio.current_task():
                self._serving.cancel()

    def _require_open(self) -> None:
        if self._error:
            raise ConnectionResetError(str(self._error))


class Multiplexer:
    """One end of a connection. With `serve`, it runs that for each stream, and cancels it if the stream is reset."""

    def __init__(self, channel: Channel, serve: Callable[[Stream], Awaitable[None]] | None = None) -> None:
        self._channel, self._serve = channel, serve
        self._loop = asyncio.get_running_loop()
        self._streams: dict[int, Stream] = {}
        self._handlers: set[asyncio.Task[None]] = set()
        self._numbers = itertools.count(1)
        self._unsent: deque[bytes] = deque()
        self._unsent_bytes = self._unacknowledged_bytes = self._silent_pings = 0
        self._has_unsent, self._has_room, self._turn = asyncio.Event(), asyncio.Event(), asyncio.Lock()
        self._window = CongestionWindow()
        self._ended: asyncio.Future[ConnectionError] = self._loop.create_future()
        self._is_closing, self._heard_s = False, self._loop.time()

    @property
    def stream_count(self) -> int:
        return len(self._streams)

    @property
    def has_ended(self) -> bool:
        return self._ended.done()

    @property
    def silent_s(self) -> float:
        """The seconds since the peer was last heard, or none until one of its pings is overdue."""
        return self._loop.time() - self._heard_s if self._silent_pings > 1 else 0

    def open(self) -> Stream:
        if self.has_ended or len(self._streams) >= MOST_STREAMS:
            raise ConnectionRefusedError("The connection has closed, or carries too many streams.")
        number = next(self._numbers) % (1 << 32)
        while number in self._streams:
            number = next(self._numbers) % (1 << 32)
        stream = self._streams[number] = Stream(self, number)
        self._put(OPEN, number)
        return stream

    def close(self, reason: bytes = b"") -> None:
        """Fails every stream. `run` then gives the peer the reason, if it can do so at once, and returns."""
        if not self.has_ended:
            self._put(CLOSE, 0, reason[:_FRAME_BYTES])
            self._is_closing = True
            self._end(ConnectionAbortedError("This end has closed the connection."))

    async def run(self) -> ConnectionError:
        """Carries frames until the connection ends, and returns why it did. The caller then closes the channel."""
        sending, *others = (
            asyncio.create_task(self._until_failure(work)) for work in (self._send, self._receive, self._ping)
        )
        try:
            await asyncio.wait([self._ended])
            if self._is_closing:
                await asyncio.wait([sending], timeout=_CLOSE_WITHIN_S)
            return self._ended.result()
        finally:
            self._end(ConnectionAbortedError("This end has stopped."))
            for task in (tasks := [sending, *others, *self._handlers]):
                task.cancel()
            await asyncio.wait(tasks)

    async def _until_failure(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            await work()
        except ConnectionError as error:
            self._end(error)
        except Exception:
            logger.exception("A multiplexed connection failed")
            self._end(ConnectionAbortedError("This end has failed."))

    def _end(self, error: ConnectionError) -> None:
        if not self.has_ended:
            self._ended.set_result(error)
            self._has_room.set()
            for stream in list(self._streams.values()):
                stream._fail(error)

    def _put(self, kind: int, stream: int, data: bytes = b"", count: int = 0) -> None:
        if self.has_ended:
            return
        self._unsent.append(frame := HEADER.pack(kind, stream, count or len(data)) + data)
        self._unsent_bytes += len(frame)
        self._window.in_flight += len(data)
        self._has_unsent.set()
        if self._unsent_bytes > _MOST_UNSENT_BYTES:
            self._end(ProtocolViolation("The other end does not read."))

    async def _wait_for_room(self) -> None:
        """Large writes take turns, a frame at a time."""
        async with self._turn:
            while (self._window.is_full or self._unsent_bytes > MESSAGE_BYTES) and not self.has_ended:
                self._has_room.clear()
                await self._has_room.wait()

    async def _send(self) -> None:
        rate = MessageRate(burst_s=0.02)
        while self._unsent or not self.has_ended:
            await self._has_unsent.wait()
            frames, room = [], MESSAGE_BYTES
            while self._unsent and len(self._unsent[0]) <= room:
                frames.append(self._unsent.popleft())
                room -= len(frames[-1])
            self._unsent_bytes -= MESSAGE_BYTES - room
            self._has_room.set()
            if not self._unsent:
                self._has_unsent.clear()
            await self._channel.send(b"".join(frames))
            if (wait_s := rate.count(len(frames), self._loop.time())) > 0:
                await asyncio.sleep(wait_s)

    async def _receive(self) -> None:
        rate = MessageRate(burst_s=10, speed=2)  # After a stall, all that an honest peer sent meanwhile comes at once.
        while not self.has_ended:
            message, at, frames = await self._channel.receive(), 0, 0
            self._silent_pings, self._heard_s = 0, self._loop.time()
            if len(message) > MESSAGE_BYTES:
                raise ProtocolViolation("The other end has sent too long a message.")
            while at < len(message) and not self.has_ended:
                at, frames = self._receive_frame(message, at), frames + 1
            if rate.count(frames, self._heard_s) > 0:
                raise ProtocolViolation("The other end sends too many messages.")
            if self._unacknowledged_bytes >= _FRAME_BYTES:
                self._acknowledge()
                await asyncio.sleep(0)  # A channel that has a backlog would never let other work run.

    def _receive_frame(self, message: bytes, at: int) -> int:
        """Acts on the frame that begins at `at`, and returns where the next one does."""
        if (start := at + HEADER.size) > len(message):
            raise ProtocolViolation("The other end has sent half a frame.")
        kind, number, count = HEADER.unpack_from(message, at)
        if (end := start + count if kind in (DATA, CLOSE) else start) > len(message):
            raise ProtocolViolation("The other end has sent half a frame.")
        self._unacknowledged_bytes += end - start
        if DATA <= kind <= CREDIT:
            if stream := self._streams.get(number):  # Otherwise it has been reset while the frame was on its way.
                stream._receive(kind, count, message[start:end])
        elif kind == ACK and count <= self._window.in_flight:
            self._window.acknowledge(count, self._loop.time())
            self._has_room.set()
        elif kind == OPEN and self._serve and number not in self._streams and len(self._handlers) < 2 * MOST_STREAMS:
            stream = self._streams[number] = Stream(self, number)
            stream._serving = asyncio.create_task(_serve_stream(self._serve, stream))
            stream._serving.add_done_callback(self._handlers.discard)
            self._handlers.add(stream._serving)
        elif kind == CLOSE:
            raise ClosedByPeer(message[start:end])
        else:
            raise ProtocolViolation("The other end has sent a frame that it may not.")
        return end

    def _acknowledge(self) -> None:
        self._put(ACK, 0, count=self._unacknowledged_bytes)
        self._unacknowledged_bytes = 0

    async def _ping(self) -> None:
        """An acknowledgement serves as the ping. It needs no answer, since any message is a sign of life."""
        while self._silent_pings < SILENT_PINGS:
            self._acknowledge()
            await asyncio.sleep(PING_EVERY_S)
            self._silent_pings += 1
        raise ConnectionResetError("The other end has fallen silent.")


async def _serve_stream(serve: Callable[[Stream], Awaitable[None]], stream: Stream) -> None:
    with stream, suppress(ConnectionError):
        await serve(stream)
