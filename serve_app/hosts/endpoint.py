"""The WebSocket route at which hosts' tunnels end."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from cluster.common.errors import Invalid, Refusal, Unauthenticated, Unavailable
from cluster.common.event_loop import within
from cluster.protocol.callers import sha256
from cluster.protocol.heartbeat import LEASE_S
from cluster.protocol.hosts import MACHINE_HEADER, Admission, HostToken
from cluster.protocol.snapshot import READ_ONLY
from cluster.tunnel.messages import (
    GOODBYE_HEADER,
    PROTOCOL_HEADER,
    TUNNEL_MOVED,
    VERSION_HEADER,
    encode_goodbye,
    require_same_protocol,
)
from cluster.tunnel.multiplexer import Multiplexer, ProtocolViolation
from cluster.tunnel.values import MalformedValue
from serve_app.common.errors import error_response
from serve_app.gateway.gateway import Gateway
from serve_app.hosts.control import ControlRelay

logger = logging.getLogger(__name__)

_MOST_ADMITTING = 64
"""Anyone can ask for a tunnel, and each asking costs the ledger a call."""
_ADMIT_WITHIN_S = 10
_CLOSE_WITHIN_S = 1
_BARRED_FOR_S = 10
_LOOK_EVERY_S = 0.2
_RECHECK_EVERY_S = 1
_NO_LEDGER = ("ledger_unavailable", "This gateway cannot reach the ledger.")


class TunnelEndpoint:
    """An ASGI application. A host's token is good here, and nowhere else."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._admitting = 0
        self._barred_until_s: dict[str, float] = {}
        """The tokens with these hashes have lately been used to send nonsense."""
        self._is_leaving = asyncio.Event()
        gateway.run_housekeeping(self._look)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await receive()
        ledger, channel = self._gateway.ledger, _AsgiChannel(receive, send)
        try:
            token, machine = self._read_hello(Headers(scope=scope))
            admit = partial(ledger.tunnels.admit, token, machine, self._gateway.id)
            relay = ControlRelay(ledger, await self._admit(admit), admit)
        except Refusal as refusal:
            goodbye = refusal.with_headers({GOODBYE_HEADER: quote(encode_goodbye(refusal))})
            return await error_response(goodbye)(scope, receive, send)
        try:
            with suppress(ConnectionError):
                await channel.accept()
                await self._serve(Multiplexer(channel), relay, token, machine)
                await channel.close()
        finally:
            await relay.close()

    def _read_hello(self, headers: Headers) -> tuple[str, str]:
        """Returns the hashes of the host's token and of its machine's secret."""
        require_same_protocol(headers.get(PROTOCOL_HEADER, ""), headers.get(VERSION_HEADER, ""))
        try:
            token = sha256(HostToken.parse(headers.get("authorization", "").removeprefix("Bearer ")).secret)
        except Invalid as refusal:
            raise Unauthenticated("invalid_host_token", refusal.message) from None
        if not (machine := headers.get(MACHINE_HEADER)):
            raise Unauthenticated("invalid_host_token", f"A host must send {MACHINE_HEADER} with its token.")
        if self._barred_until_s.get(token, 0) > time.monotonic():
            raise Unavailable("tunnel_closed", "This host's last tunnel broke the protocol. Try again shortly.")
        return token, sha256(machine)

    async def _admit(self, admit: Callable[[], Awaitable[Admission]]) -> Admission:
        if leaving := self._why_leaving():
            raise leaving
        if self._gateway.snapshot.read_only:
            raise Unavailable(*READ_ONLY)
        if self._admitting >= _MOST_ADMITTING:
            raise Unavailable("tunnel_closed", "Many hosts are connecting at once. Try again shortly.")
        self._admitting += 1
        try:
            return await within(_ADMIT_WITHIN_S, admit())
        except TimeoutError:
            raise Unavailable(*_NO_LEDGER) from None
        finally:
            self._admitting -= 1

    async def _serve(self, multiplexer: Multiplexer, relay: ControlRelay, token: str, machine: str) -> None:
        name, tunnels, control = relay.admission.terms.name, self._gateway.upstreams.hosts.tunnels, multiplexer.open()
        if earlier := tunnels.get(name):
            earlier.close(encode_goodbye(Unavailable("tunnel_closed", "A newer tunnel has replaced this one.")))
        tunnels[name] = multiplexer
        running = asyncio.create_task(multiplexer.run())
        work = relay.pass_calls_down(control), relay.pass_updates_up(control), self._end_when_leaving(multiplexer)
        relaying = list(map(asyncio.create_task, work))
        try:
            done, _ = await asyncio.wait([running, *relaying], return_when=asyncio.FIRST_COMPLETED)
            failure = next((task.exception() for task in done if task is not running), None)
            for task in relaying:
                task.cancel()
            if isinstance(failure, Refusal) and failure.code == TUNNEL_MOVED:
                tunnels.pop(name, None)
                control.reset()  # The host dials another gateway at once, and finishes its answers here meanwhile.
                await relay.close()
                await self._let_streams_finish(multiplexer, token, machine)
            elif failure and not isinstance(failure, Refusal | ConnectionError):
                logger.error("The tunnel of the host %s failed", name, exc_info=failure)
            multiplexer.close(encode_goodbye(failure) if isinstance(failure, Refusal) else b"")
            ending = await running
            logger.info("The tunnel of the host %s has ended. %s", name, failure or ending)
            if isinstance(failure, MalformedValue) or isinstance(ending, ProtocolViolation):
                self._barred_until_s[token] = time.monotonic() + _BARRED_FOR_S
        finally:
            if tunnels.get(name) is multiplexer:
                del tunnels[name]
            running.cancel()
            for task in relaying:
                task.cancel()
            await asyncio.gather(running, *relaying, return_exceptions=True)

    async def _let_streams_finish(self, multiplexer: Multiplexer, token: str, machine: str) -> None:
        """Returns early if the token is revoked."""
        with suppress(Unauthenticated):
            while multiplexer.stream_count:
                with suppress(Unavailable, TimeoutError):
                    await within(_RECHECK_EVERY_S, self._gateway.ledger.tunnels.require_token(token, machine))
                await asyncio.sleep(_RECHECK_EVERY_S)

    def _why_leaving(self) -> Refusal | None:
        gateway = self._gateway
        if gateway.is_draining:
            return Unavailable("draining", "The cluster is stopping.")
        # An outdated gateway serves its node until it retires, even if Serve has begun to stop it.
        if gateway.directory.is_retired or gateway.fault or (gateway.is_stopping() and not gateway.is_outdated):
            return Unavailable(TUNNEL_MOVED, "This gateway is being replaced.")
        if gateway.ledger_silence_s > LEASE_S:
            return Unavailable(*_NO_LEDGER)
        return None

    async def _end_when_leaving(self, multiplexer: Multiplexer) -> NoReturn:
        """Serve stops no gateway that has a connection open, and a tunnel would never end by itself."""
        while True:
            await self._is_leaving.wait()
            # A host that no other gateway is known to take stays for as long as it has streams.
            if (leaving := self._why_leaving()) and (leaving.code == TUNNEL_MOVED or multiplexer.stream_count <= 1):
                raise leaving
            await asyncio.sleep(_LOOK_EVERY_S)

    async def _look(self) -> None:
        await asyncio.sleep(_LOOK_EVERY_S)
        now_s = time.monotonic()
        self._barred_until_s = {token: until_s for token, until_s in self._barred_until_s.items() if until_s > now_s}
        if self._why_leaving():
            self._is_leaving.set()
        else:
            self._is_leaving.clear()


class _AsgiChannel:
    """Servers differ in what they raise once the client has gone."""

    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive, self._send = receive, send

    async def accept(self) -> None:
        await self._tell(type="websocket.accept")

    async def send(self, message: bytes) -> None:
        await self._tell(type="websocket.send", bytes=message)

    async def receive(self) -> bytes:
        if not isinstance(message := (await self._receive()).get("bytes"), bytes):
            raise ConnectionResetError("The connection has closed.")
        return message

    async def close(self) -> None:
        with suppress(TimeoutError):
            await within(_CLOSE_WITHIN_S, self._tell(type="websocket.close", code=1000))

    async def _tell(self, **event: object) -> None:
        try:
            await self._send(event)
        except (OSError, RuntimeError) as error:
            raise ConnectionResetError("The connection has closed.") from error
