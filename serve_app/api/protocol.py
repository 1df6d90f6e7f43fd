"""What a protocol is: some routes, and a translation between their requests and answers and the pipeline's."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from fastapi import APIRouter
from pydantic import BaseModel
from starlette.responses import Response
from starlette.types import Receive, Send

from cluster.common.chunks import Json
from cluster.common.errors import Refusal
from cluster.ledger.stores import Store
from cluster.protocol.callers import Caller
from serve_app.common.bodies import KEEP_ALIVE, RunBody, send_body
from serve_app.common.errors import error_response
from serve_app.gateway.gateway import Gateway
from serve_app.pipeline.context import RunOptions
from serve_app.pipeline.handler import Reply


class RunRoute(NamedTuple):
    """A path to which a POST starts a run. FastAPI never sees those, so this describes one for /openapi.json."""

    path: str
    operation_id: str
    request: type[BaseModel]
    example: Json
    answer: type[BaseModel]
    event: type[BaseModel] | None = None
    """One event of the stream that can be asked for in place of the answer."""


class ClientCall(NamedTuple):
    """A POST to a `RunRoute`, whose key and headers have been checked and whose body has not yet been read."""

    path: str
    caller: Caller
    options: RunOptions
    body: RunBody
    receive: Receive
    """Once the body has been read, this returns when the client leaves."""
    send: Send


@dataclass
class ClientReply(Reply):
    """A reply to a client that waits for it on its connection. Each protocol derives its replies from this."""

    send: Send

    async def keep_alive(self) -> None:
        """Only a stream can be kept alive, and only once its status has been sent."""
        if self.has_delivered:
            await send_body(self.send, [KEEP_ALIVE], more=True)


class ApiProtocol(ABC):
    """Each gateway has one instance of each protocol. Routes find it in `request.app.state.protocols`, by its class."""

    run_routes: ClassVar[Sequence[RunRoute]]
    router: ClassVar[APIRouter]
    """The protocol's other routes, which FastAPI serves."""

    def __init__(self, gateway: Gateway, run_store: Store) -> None:
        self.gateway = gateway

    @abstractmethod
    async def serve(self, call: ClientCall) -> None:
        """Parses the body, and gives a `Run` a handler for it, with a `ClientReply` that answers in this protocol."""

    def error_response(self, refusal: Refusal) -> Response:
        """Answers a request to a run route that was refused before any of its answer was sent."""
        return error_response(refusal)
