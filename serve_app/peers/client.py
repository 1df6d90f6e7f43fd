"""Connects to the other gateways' peer ports, to call their methods and to open channels."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

import aiohttp

from cluster.common.errors import Unavailable
from cluster.common.logs import REQUEST_ID, TRACEPARENT
from cluster.protocol.heartbeat import Peer
from serve_app.common.replica_errors import CONNECTION_ERRORS
from serve_app.peers.messages import PING_AFTER_S, PeerChannel, PeerMessage, PeerRefusal, peer_password
from serve_app.scheduler.node_directory import NodeDirectory

logger = logging.getLogger(__name__)

_ANSWER_WITHIN_S = 3
_CLOSE_WITHIN_S = 1

OnMessage = Callable[[PeerMessage | None], None]
"""A function that is called with each message from the peer, and at last with None, however the channel ends."""


class PeerClient:
    def __init__(self, directory: NodeDirectory) -> None:
        self.directory = directory
        self.secret = b""
        """The gateways' passwords are derived from this, which comes with each snapshot."""
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(sock_connect=_ANSWER_WITHIN_S)
        )

    def post(self, peer: Peer, path: str, body: bytes) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        return self._session.post(f"{peer.url}/{path}", data=body, headers=self._headers(peer))

    async def call(self, peer: Peer, method: str, body: bytes = b"", within_s: float = _ANSWER_WITHIN_S) -> bytes:
        """Calls one of the peer's `peer_methods`. A refusal there is raised here."""
        try:
            async with asyncio.timeout(within_s), self.post(peer, f"methods/{method}", body) as answer:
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

    async def open_channel(self, peer: Peer, topic: str) -> PeerChannel:
        """A channel's topic is the type of its first message, and picks the function that serves it."""
        url, headers = f"{peer.url}/{topic}", self._headers(peer)
        async with asyncio.timeout(_ANSWER_WITHIN_S):
            return PeerChannel(await self._session.ws_connect(url, headers=headers, heartbeat=PING_AFTER_S))

    async def close(self) -> None:
        await self._session.close()

    def _headers(self, peer: Peer) -> dict[str, str]:
        password = peer_password(self.secret, peer.gateway)
        return {"authorization": password, "x-request-id": REQUEST_ID.get(), "traceparent": TRACEPARENT.get()}


class PeerSession:
    """The asking side of a channel. It connects in the background, sends `opening`, and passes on what comes back.

    If the channel ends before either side has ended it, the directory avoids the peer for a moment.
    """

    def __init__(self, client: PeerClient, peer: Peer, opening: PeerMessage, on_message: OnMessage) -> None:
        self._channel: PeerChannel | None = None
        self._is_ended = False
        self._task = asyncio.create_task(self._run(client, peer, opening, on_message))

    def send(self, message: PeerMessage) -> None:
        if self._channel:
            self._channel.send(message)

    def close(self, last: PeerMessage) -> asyncio.Task[None]:
        """Sends the last message. The task ends once the peer has closed the channel, or has had its time to."""
        self.send(last)
        self._is_ended = True
        asyncio.get_running_loop().call_later(_CLOSE_WITHIN_S if self._channel else 0, self._task.cancel)
        return self._task

    async def _run(self, client: PeerClient, peer: Peer, opening: PeerMessage, on_message: OnMessage) -> None:
        try:
            self._channel = await client.open_channel(peer, opening.type)
            self.send(opening)
            async for message in self._channel:
                self._is_ended |= isinstance(message, PeerRefusal)
                on_message(message)
        except CONNECTION_ERRORS as error:
            # The error's repr is not logged, since it can show the request's headers, and so the password.
            logger.warning("The gateway on %s does not answer: %s %s", peer.node, type(error).__name__, error)
        finally:
            if not self._is_ended:
                client.directory.note_unreachable(peer.node, time.monotonic())
            on_message(None)
            if self._channel:
                await self._channel.close()
