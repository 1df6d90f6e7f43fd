"""What a protocol is: some routes, and a translation between their requests and answers and the pipeline's."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

from fastapi import APIRouter
from pydantic import BaseModel
from starlette.responses import Response
from starlette.types import Receive, Send

from cluster.common.chunks import Json
from cluster.common.errors import Refusal
from cluster.ledger.stores import SharedStores
from cluster.protocol.callers import Caller
from serve_app.common.bodies import BodyWriter, JsonReply, RunBody
from serve_app.common.errors import error_response
from serve_app.gateway.gateway import Gateway
from serve_app.pipeline.context import RunOptions


class RunRoute(NamedTuple):
    """A path to which a POST starts a run. FastAPI never sees those, so this describes one for /openapi.json."""

    path: str
    operation_id: str
    request: type[BaseModel]
    example: Json
    answer: type[BaseModel]
    event: type[BaseModel] | None = None
    """One event of the stream that can be asked for in place of the answer."""
    error: type[BaseModel] | None = None
    """The body of a refusal, if that is not OpenAI's."""
    own_refusals: Mapping[int, str] = {}
    """The statuses that OpenAI's routes lack, with their meanings."""


class ClientCall(NamedTuple):
    """A POST to a `RunRoute`, whose key and headers have been checked and whose body has not yet been read."""

    path: str
    headers: Mapping[bytes, bytes]
    caller: Caller
    options: RunOptions
    body: RunBody
    receive: Receive
    """Once the body has been read, this returns when the client leaves."""
    send: Send
    writer: BodyWriter | None = None


class PoolingReply(JsonReply):
    """Keeps the one chunk that holds all vectors or scores, and sends it at the end."""

    answer: Json

    def gather(self, chunks: list[Json]) -> None:
        (self.answer,) = chunks

    def whole(self, usage: Json) -> Json:
        return self.answer | {"usage": usage}


class ApiProtocol(ABC):
    """Each gateway has one instance of each protocol. Routes find it in `request.app.state.protocols`, by its class."""

    run_routes: ClassVar[Sequence[RunRoute]]
    router: ClassVar[APIRouter]
    """The protocol's other routes, which FastAPI serves."""

    def __init__(self, gateway: Gateway, stores: SharedStores) -> None:
        self.gateway = gateway

    @abstractmethod
    async def serve(self, call: ClientCall) -> None:
        """Parses the body, and gives a `Run` a handler for it, with a `ClientReply` that answers in this protocol."""

    def error_response(self, refusal: Refusal) -> Response:
        """Answers a request to a run route that was refused before any of its answer was sent."""
        return error_response(refusal)
