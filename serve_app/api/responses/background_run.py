"""One run with no client waiting for it. Its result is published first, and only then charged."""

import asyncio
import hashlib
import logging
import time

from cluster.common.chunks import Json
from cluster.common.errors import Abandoned, Refusal, Unavailable, explain
from cluster.protocol.callers import Caller
from serve_app.api.responses.kept import KeptRuns, Name
from serve_app.api.responses.output import Output, sse
from serve_app.common.errors import unexpected
from serve_app.common.json_output import dump_in_parts
from serve_app.gateway.gateway import Gateway
from serve_app.pipeline.exchange import Headers
from serve_app.pipeline.generation import Generation
from serve_app.pipeline.options import Options
from serve_app.pipeline.request import Request
from serve_app.pipeline.run import Run

logger = logging.getLogger(__name__)

LOST = ("run_lost", "Slotbook restarted, or could not store the result. Nothing was charged; send the request again.")

_CANCELLED = "cancelled"


def store_failed(error: OSError) -> Unavailable:
    logger.error("The store of background runs failed. %s", explain(error))
    return Unavailable("run_store_unavailable", "Background runs cannot be stored or read now. Try again later.")


class BackgroundRun:
    """It is its own generation's reply."""

    def __init__(self, gateway: Gateway, caller: Caller, request: Request, options: Options, output: Output) -> None:
        self.headers: Headers = []
        self.has_delivered = False
        self.listener: asyncio.Queue[list[bytes] | None] | None = None
        """It gets the stream's bytes, since events that nobody reads would be a burden on the garbage collector."""
        self.has_told_the_end = False
        self.accepted: asyncio.Future[Refusal | None] = asyncio.get_running_loop().create_future()
        """Done once it is stored and has its place, or else with the reason why not."""
        self._output = output
        self._generation = Generation(request, gateway.cache_salt(caller), self)
        self.run = Run(gateway, caller, self._generation, options)
        self._closing: list[Json] = []

    @property
    def progress(self) -> Json | None:
        """None from its end on, when only the published result counts."""
        response = self._output.response
        return response if response["status"] in ("queued", "in_progress") else None

    def cancel(self) -> None:
        self.run.interrupt(Abandoned(_CANCELLED, "The run was cancelled."))

    async def carry_out(self, kept: KeptRuns, name: Name, request: bytes) -> None:
        try:
            await asyncio.to_thread(kept.accept, name, request, self._output.response)
        except OSError as error:
            return self.accepted.set_result(store_failed(error))
        digest = None
        try:
            refusal = await self._answer()
            if self.accepted.done():
                digest = await self._publish(kept, name)
        finally:
            await self.run.settle(digest)
            self._tell(None)
        if not self.accepted.done():
            try:
                await asyncio.to_thread(kept.delete, name)
            finally:
                self.accepted.set_result(refusal)
        return None

    async def add(self, chunks: list[Json]) -> None:
        self._tell(self._output.add(chunks))

    def forget(self) -> bool:
        if self.listener is None:
            self._output.forget()
        return self.listener is None

    async def keep_alive(self) -> None:
        if self.listener:
            self.listener.put_nowait([])

    async def finish(self, usage: Json) -> None:
        self._closing = self._output.finish(usage, int(time.time()))

    async def break_off(self, refusal: Refusal) -> None:
        if refusal.code == _CANCELLED:
            self._output.cancel(self._generation.usage())
        else:
            self._closing = self._output.fail(refusal, self._generation.usage())

    async def _answer(self) -> Refusal | None:
        try:
            await self.run.answer(self._accept)
            await self._generation.finish()
            return None
        except Refusal as error:
            refusal = error
        except Exception as error:
            self.run.fail(error)
            refusal = unexpected()
        await self.break_off(refusal)
        return refusal

    def _accept(self) -> None:
        if not self.accepted.done():
            self.accepted.set_result(None)
            self._tell(self._output.opening())

    async def _publish(self, kept: KeptRuns, name: Name) -> str | None:
        # Joining and hashing let go of the GIL, and a result may be tens of megabytes.
        result = await asyncio.to_thread(b"".join, dump_in_parts(self._output.response))
        digest = await asyncio.to_thread(hashlib.sha256, result)
        failure = Unavailable(*LOST)  # if another gateway has published that first
        try:
            if await asyncio.to_thread(kept.publish, name, result) == result:
                self._tell(self._closing)
                self.has_told_the_end = bool(self._closing)
                self.has_delivered = bool(self._output.response["output"])  # what can be read is paid for
                return digest.hexdigest()
        except OSError as error:
            failure = store_failed(error)
        self.run.fail(failure)
        return None

    def _tell(self, events: list[Json] | None) -> None:
        if self.listener and events != []:
            self.listener.put_nowait(None if events is None else sse(events))
