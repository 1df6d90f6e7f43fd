"""A replica's answer as another gateway passes it on, over the channel of the request's lease."""

import asyncio
from collections.abc import Mapping
from types import MappingProxyType

from cluster.common.logs import TRACEPARENT
from cluster.common.units import MIB
from serve_app.common.upstream_response import HasShortcut, UpstreamResponse
from serve_app.peers.channel import Incoming, PeerChannel
from serve_app.peers.messages import AnswerBegun, AnswerEnded, LeaseEvent, PostBody

_MOST_UNREAD_BYTES = MIB // 4


class RelayedAnswer(HasShortcut):
    """Is both a `PendingResponse` and its `UpstreamResponse`."""

    headers: Mapping[str, str] = MappingProxyType({})
    transport = None
    """The other gateway batches the reads of the replica, so these need no pause of their own."""

    def __init__(self, channel: PeerChannel, path: str, body: bytes) -> None:
        self.status, self.is_whole = 0, False
        self._channel, self._path, self._body = channel, path, body
        self._unread: list[bytes] = []
        self._unread_bytes = 0
        self._has_ended = False
        self._arrival: asyncio.Future[None] | None = None

    async def __aenter__(self) -> UpstreamResponse:
        if not self._has_ended:
            self._channel.send(PostBody(path=self._path, traceparent=TRACEPARENT.get()), more=True)
            self._channel.send_body(self._body)
        try:
            while not self.status:
                await self._next_arrival()
        except BaseException:
            self.abort()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self.abort()

    async def read(self) -> bytes:
        while not (self._unread or self.is_whole):
            await self._next_arrival()
        return self._take_unread()

    def abort(self) -> None:
        self._take_unread()
        if not self._has_ended:
            self._channel.send(LeaseEvent(type="abort"))
            self.receive(None)

    def receive(self, incoming: Incoming) -> None:
        """What comes before the status is the rest of an earlier answer, which was aborted."""
        if self._has_ended:
            return
        if isinstance(incoming, bytes):
            if not (self.status and (rest := self._offer(incoming))):
                return
            self._unread.append(rest)
            self._unread_bytes += len(rest)
            if self._unread_bytes > _MOST_UNREAD_BYTES:
                self._channel.set_paused(True)
        elif isinstance(incoming, AnswerBegun):
            self.status = incoming.status
            if incoming.retry_after:
                self.headers = {"retry-after": incoming.retry_after}
        elif isinstance(incoming, AnswerEnded) and incoming.is_whole:
            self._has_ended = self.is_whole = self.status > 0
        else:
            self._has_ended = True
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    def _offer(self, data: bytes) -> bytes:
        """Returns what the shortcut leaves. While the reader waits, nothing is unread."""
        if not (self.shortcut and self._arrival and not self._arrival.done()):
            return data
        try:
            return self.shortcut(data)
        except Exception as error:
            self._arrival.set_exception(error)
            return b""

    def _take_unread(self) -> bytes:
        if self._unread_bytes > _MOST_UNREAD_BYTES:
            self._channel.set_paused(False)
        data, self._unread_bytes = b"".join(self._unread), 0
        self._unread.clear()
        return data

    def _next_arrival(self) -> asyncio.Future[None]:
        if self._has_ended:
            raise ConnectionResetError("The answer was broken off at the replica's gateway.")
        self._arrival = asyncio.get_running_loop().create_future()
        return self._arrival
