"""A TCP relay on loopback that can delay, hold or cut what passes, for kernels that have no netem."""

import asyncio
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_CHUNK_BYTES = 65536
_MOST_CHUNKS = 256


class FaultyRelay:
    """It runs on a thread of its own for as long as the process does."""

    def __init__(self, host: str, port: int) -> None:
        self._target = host, port
        self._delay_s = 0.0
        self._is_cut = self._is_silent = False
        self._transports: set[asyncio.WriteTransport] = set()
        listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(asyncio.start_server(self._serve, sock=listener))
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    @contextmanager
    def cut(self) -> Iterator[None]:
        """Resets every connection, and each new one, as a router that restarts does."""
        self._is_cut = True
        self._loop.call_soon_threadsafe(self._abort_all)
        yield
        self._is_cut = False

    @contextmanager
    def silenced(self) -> Iterator[None]:
        """Passes nothing on, not even a connection's end, as a link that drops packets does."""
        self._is_silent = True
        yield
        self._is_silent = False

    @contextmanager
    def delayed(self, each_way_s: float) -> Iterator[None]:
        self._delay_s = each_way_s
        yield
        self._delay_s = 0

    def _abort_all(self) -> None:
        for transport in self._transports:
            transport.abort()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        ends = {writer.transport}
        with suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection(*self._target)
            ends.add(far_writer.transport)
            self._transports |= ends
            if not self._is_cut:
                await asyncio.gather(self._carry(reader, far_writer), self._carry(far_reader, writer))
        self._transports -= ends
        for transport in ends:
            transport.abort()

    async def _carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Each chunk is delayed from its own arrival, so a delay does not narrow the link."""
        on_the_way: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(_MOST_CHUNKS)

        async def receive() -> None:
            with suppress(OSError):
                while chunk := await reader.read(_CHUNK_BYTES):
                    await on_the_way.put((time.monotonic() + self._delay_s, chunk))
            await on_the_way.put((0, b""))

        receiving = asyncio.create_task(receive())
        try:
            while True:
                due_s, chunk = await on_the_way.get()
                await asyncio.sleep(due_s - time.monotonic())
                while self._is_silent:
                    await asyncio.sleep(0.05)
                if not chunk:
                    return writer.close()
                writer.write(chunk)
                await writer.drain()
        finally:
            receiving.cancel()
