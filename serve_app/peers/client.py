"""Connects to the other gateways' peer ports, and keeps those connections open for the requests that follow."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import aiohttp
from yarl import URL

from cluster.common.errors import Unavailable
from cluster.common.logs import REQUEST_ID, TRACEPARENT
from cluster.protocol.heartbeat import Peer
from serve_app.common.replica_errors import CONNECTION_ERRORS
from serve_app.common.upstream_response import PendingResponse
from serve_app.peers.messages import (
    PING_AFTER_S,
    ChannelKept,
    Opening,
    PeerChannel,
    PeerMessage,
    PeerRefusal,
    peer_password,
)
from serve_app.routing.upstreams import EngineConnection, PendingEngineResponse
from serve_app.scheduler.node_directory import NodeDirectory

logger = logging.getLogger(__name__)

_ANSWER_WITHIN_S = 3
_CLOSE_WITHIN_S = 1
_KEEP_IDLE_S = 30

OnMessage = Callable[[PeerMessage | None], None]
"""A function that is called with each message from the peer, and at last with None, however the session ends."""


@dataclass
class _Idle:
    """The connections to one peer that nothing uses now. The last is used first, so that a surplus grows old."""

    posts: list[EngineConnection] = field(default_factory=list)
    channels: dict[str, list["_KeptChannel"]] = field(default_factory=dict)
    """These are by their topics."""


class PeerClient:
    def __init__(self, directory: NodeDirectory) -> None:
        self.directory = directory
        self.secret = b""
        """The gateways' passwords are derived from this, which comes with each snapshot."""
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(sock_connect=_ANSWER_WITHIN_S)
        )
        self._idle: dict[str, _Idle] = {}

    def post(self, peer: Peer, path: str, body: bytes) -> PendingResponse:
        idle = self._idle_at(peer).posts
        return _PendingPeerResponse(peer.url, idle, "POST", f"{peer.url}/{path}", self._headers(peer), body)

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

    def begin(self, peer: Peer, opening: Opening, on_message: OnMessage) -> "PeerSession":
        """Sends `opening` on an idle channel or a new one. Its type is the topic, which picks who serves it."""
        opening.keeps_channel, opening.request_id = True, REQUEST_ID.get()
        idle = self._idle_at(peer).channels.setdefault(opening.type, [])
        channel = idle.pop() if idle else _KeptChannel(self, peer, opening.type, idle)
        return channel.begin(opening, on_message)

    async def open_channel(self, peer: Peer, topic: str) -> PeerChannel:
        url, headers = f"{peer.url}/{topic}", self._headers(peer)
        return PeerChannel(await self._session.ws_connect(url, headers=headers, heartbeat=PING_AFTER_S))

    async def close(self) -> None:
        self._keep_only(set())
        await self._session.close()

    def _idle_at(self, peer: Peer) -> _Idle:
        if peer.gateway not in self._idle:
            self._keep_only({one.gateway for one in self.directory.peers.values()})
            self._idle[peer.gateway] = _Idle()
        return self._idle[peer.gateway]

    def _keep_only(self, gateways: set[str]) -> None:
        """Idle channels need no closing, since they end by themselves."""
        for gone in self._idle.keys() - gateways:
            for connection in self._idle.pop(gone).posts:
                connection.abort()

    def _headers(self, peer: Peer) -> dict[str, str]:
        password = peer_password(self.secret, peer.gateway)
        return {"authorization": password, "x-request-id": REQUEST_ID.get(), "traceparent": TRACEPARENT.get()}


class _PendingPeerResponse(PendingEngineResponse):
    """A peer is asked as an engine is, but at a URL in place of a socket."""

    async def _connect(self) -> EngineConnection:
        url = URL(self._address)
        try:
            async with asyncio.timeout(_ANSWER_WITHIN_S):
                loop = asyncio.get_running_loop()
                return (await loop.create_connection(EngineConnection, str(url.host), url.port or 0))[1]
        except OSError as error:
            raise ConnectionRefusedError(str(error)) from error


class PeerSession:
    """The asking side of one lease or permit, which has a channel to itself for as long as it lasts."""

    def __init__(self, channel: "_KeptChannel", opening: Opening, on_message: OnMessage) -> None:
        self.opening, self.on_message = opening, on_message
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.is_ending = False
        """One side has had its last word, so the end of the channel is no failure."""
        self._channel = channel

    def send(self, message: PeerMessage) -> None:
        if self._channel.session is self and not self._channel.is_releasing:
            self._channel.send(message)

    def close(self, last: PeerMessage) -> asyncio.Future[None]:
        """Sends the last message. The future is done once the peer has acted on it, or has had its time to."""
        if self._channel.session is self and not self._channel.is_releasing:
            self.is_ending = True
            self._channel.release(last)
        return self.ended


class _KeptChannel:
    """Connects in the background, and carries one session after another.

    If it ends before either side has ended its session, the directory avoids the peer for a moment.
    """

    def __init__(self, client: PeerClient, peer: Peer, topic: str, idle: list["_KeptChannel"]) -> None:
        self.session: PeerSession | None = None
        self.is_releasing = False
        self._client, self._peer, self._idle = client, peer, idle
        self._channel: PeerChannel | None = None
        self._deadline: asyncio.TimerHandle | None = None
        self._task = asyncio.create_task(self._run(topic))
        self._task.add_done_callback(lambda _: self._end())

    def begin(self, opening: Opening, on_message: OnMessage) -> PeerSession:
        self.session = PeerSession(self, opening, on_message)
        self._end_in(_ANSWER_WITHIN_S)  # Pings would take five times as long to show that the peer is gone.
        self.send(opening)
        return self.session

    def send(self, message: PeerMessage) -> None:
        if self._channel:
            self._channel.send(message)

    def release(self, last: PeerMessage) -> None:
        self.send(last)
        self.is_releasing = True
        self._end_in(_CLOSE_WITHIN_S if self._channel else 0)

    async def _run(self, topic: str) -> None:
        try:
            self._channel = await self._client.open_channel(self._peer, topic)
            assert self.session is not None
            if not self.is_releasing:
                self.send(self.session.opening)
                async for message in self._channel:
                    self._receive(message)
        except CONNECTION_ERRORS as error:
            # The error's repr is not logged, since it can show the request's headers, and so the password.
            logger.warning("The gateway on %s does not answer: %s %s", self._peer.node, type(error).__name__, error)
        finally:
            self._end()
            if self._channel:
                await self._channel.close()

    def _receive(self, message: PeerMessage) -> None:
        if isinstance(message, ChannelKept):
            self._end_session()
            if not self._task.cancelling():
                self._idle.append(self)
                self._end_in(_KEEP_IDLE_S)
        elif self.session:
            if not self.is_releasing:
                self._end_in(None)
            self.session.is_ending |= isinstance(message, PeerRefusal)
            self.session.on_message(message)

    def _end_in(self, seconds: float | None) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline = None if seconds is None else asyncio.get_running_loop().call_later(seconds, self._give_up)

    def _give_up(self) -> None:
        self._leave_idle()
        self._task.cancel()

    def _end(self) -> None:
        self._end_in(None)
        self._leave_idle()
        if self.session and not self.session.is_ending:
            self._client.directory.note_unreachable(self._peer.node, time.monotonic())
        self._end_session()

    def _leave_idle(self) -> None:
        if self in self._idle:
            self._idle.remove(self)

    def _end_session(self) -> None:
        session, self.session, self.is_releasing = self.session, None, False
        if session:
            session.ended.set_result(None)
            session.on_message(None)
