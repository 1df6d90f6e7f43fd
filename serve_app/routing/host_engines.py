"""Sends requests to the engines of hosts, through the tunnels that end at this gateway.

A request holds only the engine's id, a path and a body. It has no headers, so none can tell a host whose request it is.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import cast

from cluster.protocol.reconcile import ReplicaLoad
from cluster.protocol.snapshot import Replica
from cluster.tunnel.messages import ANSWER_HEAD, REQUEST_HEAD, RequestHead
from cluster.tunnel.multiplexer import Multiplexer, Stream
from cluster.tunnel.values import MalformedValue, read_sized, write_sized

_MOST_HEAD_BYTES = 1024


class HostEngines:
    def __init__(self) -> None:
        self.tunnels: dict[str, Multiplexer] = {}
        """The open tunnels, by their hosts' names."""

    def as_heard(self, loads: Mapping[str, ReplicaLoad], replicas: Iterable[Replica]) -> dict[str, ReplicaLoad]:
        """Vouches for a host's replica only until the host was last heard, so that all of a silent cut is credited."""
        heard = dict(loads)
        for replica in replicas:
            load = replica.host and heard.pop(replica.id, None)
            if replica.host and load and (tunnel := self.tunnels.get(replica.host.name)):
                heard[replica.id] = replace(load, silent_s=max(load.silent_s, tunnel.silent_s))
        return heard

    @asynccontextmanager
    async def request(self, replica: Replica, path: str, body: bytes = b"") -> AsyncIterator["TunnelResponse"]:
        """A tunnel that is cut, or a host that talks nonsense, raises what a broken connection to an engine would."""
        if not (tunnel := replica.host and self.tunnels.get(replica.host.name)):
            raise ConnectionRefusedError("The host is not connected to this gateway.")
        with tunnel.open() as stream:
            await REQUEST_HEAD.write(stream, RequestHead(replica.id, replica.generation, path))
            await write_sized(stream, body)
            stream.end()
            try:
                answer = ANSWER_HEAD.decode(await read_sized(stream, _MOST_HEAD_BYTES))
            except MalformedValue as error:
                raise ConnectionResetError(error.message) from None
            if answer.status == "unreachable":
                raise ConnectionRefusedError("The host cannot reach the engine.")
            yield TunnelResponse(stream, answer.status, answer.content_type)


class TunnelResponse:
    """An `UpstreamResponse` that comes through a tunnel."""

    def __init__(self, stream: Stream, status: int, content_type: str) -> None:
        self.status, self.headers = status, {"content-type": content_type}
        self.read, self.abort = stream.read, stream.reset
        self.transport = cast(asyncio.Transport, stream)  # It is only paused and resumed.
        self._stream = stream

    @property
    def is_whole(self) -> bool:
        return self._stream.is_whole
