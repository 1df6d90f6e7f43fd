"""What the pipeline writes an answer to. Each protocol has its own replies."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from starlette.types import Send

from cluster.common.chunks import Json
from cluster.common.errors import Refusal

ChunkOf = Callable[[object], Json]
"""Returns a chunk that is like the last one of an answer, with this in place of its text."""
AddTexts = Callable[[list[str]], None]


class Reply(ABC):
    """Takes an answer in the pipeline's form, and gives it to the client in a protocol's own."""

    headers: Mapping[str, str] = {}
    """The pipeline sets these before the first chunk, to say where and under which tier the request runs."""
    has_delivered = False
    """Some of the answer has gone to the client, so it cannot begin again."""
    written_s = 0.0
    """When the client was last sent anything, on the monotonic clock."""

    @abstractmethod
    async def add(self, chunks: list[Json]) -> None:
        """Takes the next chunks of the answer."""

    def text_adder(self, chunk_of: ChunkOf) -> AddTexts | None:
        """Returns what adds such a chunk for each text, at once. It may be called only while the reply `has_room`."""
        return None

    def has_room(self) -> bool:
        return True

    @abstractmethod
    async def finish(self, usage: Json) -> None:
        """Ends an answer that is whole."""

    @property
    def can_begin_again(self) -> bool:
        return not self.has_delivered

    def reset(self) -> bool:
        """Forgets all that was added, so that the answer can begin again. Returns False if it is too late for that."""
        return self.can_begin_again

    def rename(self, model: str, context: int) -> None:  # noqa: B027
        """Has the answer name another model, which is to give all of it."""

    async def keep_alive(self) -> None:  # noqa: B027
        """Shows a client that has heard nothing for a while that its run goes on. Only a stream can."""

    async def note_pause(self) -> None:  # noqa: B027
        """Says that the answer was preempted or broke off, and will be continued."""

    async def fail(self, refusal: Refusal) -> None:
        """Ends an answer that is not whole. It raises the refusal if that can still be the HTTP status."""
        raise refusal


@dataclass
class ClientReply(Reply):
    """A reply to a client that waits for it on its connection. Each protocol derives its replies from this."""

    send: Send
    own_headers: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    """The protocol's own headers, which go out beside the pipeline's."""
