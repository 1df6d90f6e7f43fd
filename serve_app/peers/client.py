"""Connects to the other gateways' peer ports, and keeps those connections open for the requests that follow."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Coroutine, Mapping
from contextlib import asynccontextmanager
from functools import partial

import aiohttp
from yarl import URL

from cluster.common.errors import Unavailable
from cluster.common.logs import REQUEST_ID, TRACEPARENT
from cluster.protocol.heartbeat import Peer
from serve_app.common.replica_errors import CONNECTION_ERRORS
from serve_app.common.upstream_response import AiohttpResponse, PendingResponse, UpstreamResponse
from serve_app.peers import messages
from serve_app.peers.channel import Incoming, MessageChannel, OnIncoming, PeerChannel
from serve_app.peers.messages import Opening, PeerMessage, PeerRefusal, peer_password
from serve_app.peers.relayed_answer import RelayedAnswer
from serve_app.peers.websocket_channel import WEBSOCKET_PING_S, WebSocketToPeer
from serve_app.scheduler.node_directory import NodeDirectory

logger = logging.getLogger(__name__)

_ANSWER_WITHIN_S = 3
_CLOSE_WITHIN_S = 1
_KEEP_IDLE_S = 30

_OF_ANSWER = (bytes, messages.AnswerBegun, messages.AnswerEnded)
_LAST_WORDS = (messages.SlotsReleased, messages.PermitReleased)


class PeerClient:
    def __init__(self, directory: NodeDirectory) -> None:
        self.directory = directory
        self.secret = b""
        """The gateways' passwords are derived from this, which comes with each snapshot."""
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(sock_connect=_ANSWER_WITHIN_S)
        )
        self._idle: dict[str, dict[PeerChannel, None]] = {}
        """Each peer's channels that nothing uses now. The last is used first, so that a surplus grows old."""
        self._tasks: set[asyncio.Task[None]] = set()

    async def call(self, peer: Peer, method: str, body: bytes = b"", within_s: float = _ANSWER_WITHIN_S) -> bytes:
        """Calls one of the peer's `peer_methods`. A refusal there is raised here."""
        url, headers = f"{peer.url}/methods/{method}", self._headers(peer)
        try:
            async with asyncio.timeout(within_s), self._session.post(url, data=body, headers=headers) as answer:
                if answer.status == PeerRefusal.STATUS:
                    raise PeerRefusal.model_validate_json(await answer.read()).refusal
                answer.raise_for_status()
                return await answer.read()
        except CONNECTION_ERRORS:
            raise Unavailable("node_unreachable", f"The node {peer.node} does not answer. Try again shortly.") from None

    async def call_all(self, method: str, within_s: float, body: bytes = b"") -> list[bytes]:
        """Calls the method at every live peer, and returns the answers of those that succeed in time."""
        calls = (self.call(peer, method, body, within_s) for peer in self.directory.live_peers)
        return [answer for answer in await asyncio.gather(*calls, return_exceptions=True) if isinstance(answer, bytes)]

    def begin(self, peer: Peer, opening: Opening, on_incoming: OnIncoming) -> "PeerSession":
        """Sends `opening` on an idle channel or a new one. `on_incoming` gets the messages that follow."""
        opening.request_id = REQUEST_ID.get()
        idle = self._idle.get(peer.gateway)
        channel = idle.popitem()[0] if idle else self._open_channel(peer, opening)
        return PeerSession(self, peer, channel, opening, on_incoming)

    def keep(self, peer: Peer, channel: PeerChannel) -> None:
        self._idle.setdefault(peer.gateway, {})[channel] = None
        channel.on_incoming = partial(self._while_idle, peer.gateway, channel)
        channel.close_in(_KEEP_IDLE_S)

    @asynccontextmanager
    async def post(self, peer: Peer, path: str, body: bytes) -> AsyncIterator[UpstreamResponse]:
        async with self._session.post(f"{peer.url}/{path}", data=body, headers=self._headers(peer)) as response:
            yield AiohttpResponse(response)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self._session.close()

    def _while_idle(self, gateway: str, channel: PeerChannel, incoming: Incoming) -> None:
        if incoming is None:
            del self._idle[gateway][channel]

    def _open_channel(self, peer: Peer, opening: Opening) -> MessageChannel:
        """Connects in the background. What is sent meanwhile waits in the channel."""
        self._idle = {gateway: idle for gateway, idle in self._idle.items() if idle}
        if peer.siblings is None:  # Only a gateway of 0.4 knows nothing of those.
            old = WebSocketToPeer()
            old.task = self._start(peer, self._run_websocket(f"{peer.url}/{opening.type}", self._headers(peer), old))
            old.task.add_done_callback(lambda _: old.on_incoming(None))
            return old
        channel = PeerChannel()
        task = self._start(peer, run_channel(peer.url, self._headers(peer)["authorization"], channel))
        task.add_done_callback(lambda _: channel.close())
        return channel

    def _start(self, peer: Peer, connection: Coroutine[None, None, None]) -> asyncio.Task[None]:
        def log_failure(task: asyncio.Task[None]) -> None:
            self._tasks.remove(task)
            if not task.cancelled() and (error := task.exception()):
                # The error's repr is not logged, since it can show the request's headers, and so the password.
                logger.warning("The gateway on %s does not answer: %s %s", peer.node, type(error).__name__, error)

        self._tasks.add(task := asyncio.create_task(connection))
        task.add_done_callback(log_failure)
        return task

    async def _run_websocket(self, url: str, headers: Mapping[str, str], channel: WebSocketToPeer) -> None:
        await channel.run(await self._session.ws_connect(url, headers=headers, heartbeat=WEBSOCKET_PING_S))

    def _headers(self, peer: Peer) -> dict[str, str]:
        password = peer_password(self.secret, peer.gateway)
        return {"authorization": password, "x-request-id": REQUEST_ID.get(), "traceparent": TRACEPARENT.get()}


async def run_channel(url: str, password: str, channel: PeerChannel) -> None:
    """Connects the channel to a peer port, and returns when it has closed."""
    host, port = str(URL(url).host), URL(url).port or 0
    async with asyncio.timeout(_ANSWER_WITHIN_S):
        transport, _ = await asyncio.get_running_loop().create_connection(lambda: channel, host, port)
    if not transport.is_closing():
        transport.write(f"GET /channel HTTP/1.1\r\nhost: peer\r\nauthorization: {password}\r\n\r\n".encode())
    await asyncio.wait([channel.closed])
    if not channel.was_opened:
        raise ConnectionRefusedError(f"{url} took the connection, but opened no channel.")


class PeerSession:
    """The asking side of one lease or permit, which has a channel to itself for as long as it lasts.

    If the channel ends before either side has ended the session, the directory avoids the peer for a moment.
    """

    def __init__(
        self, client: PeerClient, peer: Peer, channel: MessageChannel, opening: Opening, on_incoming: OnIncoming
    ) -> None:
        self._client, self._peer, self._channel, self._on_incoming = client, peer, channel, on_incoming
        self._answer: RelayedAnswer | None = None
        self._ended: asyncio.Future[None] | None = None
        self._was_answered = self._was_refused = self._has_released = self._peer_has_released = self._is_over = False
        channel.on_incoming = self._receive
        channel.close_in(_ANSWER_WITHIN_S)  # Pings would take five times as long to show that the peer is gone.
        channel.send(opening)

    def send(self, message: PeerMessage) -> None:
        if not self._has_released:
            self._channel.send(message)

    def post(self, lease_id: str, path: str, body: bytes) -> PendingResponse:
        if not isinstance(self._channel, PeerChannel):
            return self._client.post(self._peer, f"slots/{lease_id}/{path}", body)
        if self._is_over or self._has_released:
            raise ConnectionResetError("The channel to the replica's gateway was closed.")
        self._answer = RelayedAnswer(self._channel, path, body)
        return self._answer

    def close(self, last: PeerMessage) -> asyncio.Future[None] | None:
        """Sends the last message. If it returns a future, that is done once the peer has answered or had its time."""
        if not (self._has_released or self._is_over):
            if self._answer:  # The channel may be paused for it.
                self._answer.abort()
            self._has_released = True
            if self._peer_has_released and isinstance(self._channel, PeerChannel):
                self._channel.send(last, more=True)
                asyncio.get_running_loop().call_soon(self._channel.flush)  # The client's last bytes go first.
                self._end(is_kept=True)
            else:
                self._channel.send(last)
                self._channel.close_in(_CLOSE_WITHIN_S)
                self._ended = asyncio.get_running_loop().create_future()
        return self._ended

    def _receive(self, incoming: Incoming) -> None:
        if type(incoming) in _OF_ANSWER:
            if self._answer:
                self._answer.receive(incoming)
        elif incoming is None:
            self._end(is_kept=False)
        else:
            if not (self._was_answered or self._has_released):
                self._channel.close_in(math.inf)
            self._was_answered = True
            self._was_refused |= type(incoming) is PeerRefusal
            self._peer_has_released |= type(incoming) in _LAST_WORDS
            self._on_incoming(incoming)
            if self._has_released and self._peer_has_released:
                self._end(is_kept=True)

    def _end(self, *, is_kept: bool) -> None:
        if self._is_over:
            return
        self._is_over = True
        if is_kept and isinstance(self._channel, PeerChannel):
            self._client.keep(self._peer, self._channel)
        elif not (self._has_released or self._peer_has_released or self._was_refused):
            self._client.directory.note_unreachable(self._peer.node, time.monotonic())
        if self._answer:
            self._answer.receive(None)
        if self._ended and not self._ended.done():
            self._ended.set_result(None)
        on_incoming, self._on_incoming = self._on_incoming, _ignore  # The collector then has no cycle to find.
        on_incoming(None)


def _ignore(incoming: Incoming) -> None:
    pass
