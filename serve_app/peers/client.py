"""Connections to the other gateways' peer ports."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

import aiohttp

from cluster.common.errors import Unavailable
from cluster.common.logs import REQUEST_ID
from cluster.protocol.heartbeat import Peer
from serve_app.peers.wire import HEARTBEAT_S, Line, Message, Refused, password
from serve_app.scheduler.directory import Directory

logger = logging.getLogger(__name__)

_ANSWER_WITHIN_S = 3
_FAREWELL_WITHIN_S = 1

Listener = Callable[[Message | None], None]
"""Hears None last, however the line ends."""


class Peers:
    def __init__(self, directory: Directory) -> None:
        self.directory = directory
        self.secret = b""
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(sock_connect=_ANSWER_WITHIN_S)
        )

    def open_session(self, peer: Peer, topic: str, opening: Message, listener: Listener) -> "Call":
        return Call(self, peer, topic, opening, listener)

    def post(self, peer: Peer, path: str, body: bytes) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        return self._session.post(f"{peer.url}/{path}", data=body, headers=self._headers(peer))

    async def call(self, peer: Peer, question: str, body: bytes = b"", within_s: float = _ANSWER_WITHIN_S) -> bytes:
        try:
            async with asyncio.timeout(within_s), self.post(peer, f"questions/{question}", body) as answer:
                if answer.status == Refused.STATUS:
                    raise Refused.model_validate_json(await answer.read()).refusal
                answer.raise_for_status()
                return await answer.read()
        except (aiohttp.ClientError, OSError):
            raise Unavailable("node_unreachable", f"The node {peer.node} does not answer. Try again shortly.") from None

    async def call_all(self, question: str, within_s: float, body: bytes = b"") -> list[bytes]:
        """The answers of those that answer."""
        asked = (self.call(peer, question, body, within_s) for peer in self.directory.punctual)
        return [answer for answer in await asyncio.gather(*asked, return_exceptions=True) if isinstance(answer, bytes)]

    async def open_line(self, peer: Peer, topic: str) -> Line:
        async with asyncio.timeout(_ANSWER_WITHIN_S):
            return Line(
                await self._session.ws_connect(
                    f"{peer.url}/{topic}", headers=self._headers(peer), heartbeat=HEARTBEAT_S
                )
            )

    async def close(self) -> None:
        await self._session.close()

    def _headers(self, peer: Peer) -> dict[str, str]:
        return {"authorization": password(self.secret, peer.gateway), "x-request-id": REQUEST_ID.get()}


class Call:
    """This side of a line. Whatever it holds at the peer is given up when the line ends."""

    def __init__(self, peers: Peers, peer: Peer, topic: str, opening: Message, listener: Listener) -> None:
        self._line: Line | None = None
        self._is_over = False
        self._task = asyncio.create_task(self._converse(peers, peer, topic, opening, listener))

    def say(self, message: Message) -> None:
        if self._line:
            self._line.say(message)

    def hang_up(self, last: Message) -> asyncio.Task[None]:
        """The task ends once the peer has taken note, or has had its time to."""
        self.say(last)
        self._is_over = True
        asyncio.get_running_loop().call_later(_FAREWELL_WITHIN_S if self._line else 0, self._task.cancel)
        return self._task

    async def _converse(self, peers: Peers, peer: Peer, topic: str, opening: Message, listener: Listener) -> None:
        try:
            self._line = await peers.open_line(peer, topic)
            self.say(opening)
            async for message in self._line:
                self._is_over |= isinstance(message, Refused)
                listener(message)
        except (aiohttp.ClientError, OSError) as error:
            # Not its repr, which can show the request's headers, and so the password.
            logger.warning("The gateway on %s does not answer: %s %s", peer.node, type(error).__name__, error)
        finally:
            if not self._is_over:
                peers.directory.shun(peer.node, time.monotonic())
            listener(None)
            if self._line:
                await self._line.close()
