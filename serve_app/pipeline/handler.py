"""What a protocol gives the pipeline: a handler for its kind of request, which has a reply to write to."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from cluster.common.chunks import Json
from cluster.common.errors import Invalid
from cluster.protocol.snapshot import Route
from serve_app.common.labels import Labels
from serve_app.common.prompts import PromptCount
from serve_app.common.reply import Reply
from serve_app.common.streams import TokenCount
from serve_app.common.upstream_response import UpstreamResponse
from serve_app.gateway.gateway import Gateway
from serve_app.scheduler.request import ScheduledRequest


class Demand(NamedTuple):
    """What a request asks of a replica and of a balance, as far as that can be known beforehand."""

    slots: int
    input_tokens: int
    """The count stands in where the replica gives none. It depends on no other request, so it may be billed."""
    input_bytes: int
    """A token is at least a byte, so only a template can make more tokens than this."""
    most_input_tokens: int
    max_tokens: int | None
    """The limit on the output of each slot, if the request gave one."""
    conversation: int | None = None
    """A number that the turns of one conversation share, so that they can find their cached prefix."""
    cache_key: int | None = None
    """A number that stands for the request's `prompt_cache_key`."""
    prefix_hashes: tuple[int, ...] = ()
    can_continue: bool = False
    unsuitable: frozenset[str] = frozenset()
    """The ids of the replicas whose dialect cannot honour one of the request's fields."""
    has_token_ids: bool = False
    """The request names tokens by their ids, which would mean others to another model."""


class Attempt(NamedTuple):
    """One try at getting the answer, or the rest of it, from a replica."""

    request: ScheduledRequest
    headers: Mapping[str, str]
    """The client gets these if this attempt begins the answer."""
    is_paced: bool
    """A seat gets its tokens no faster than its rate."""
    after_write: Callable[[], None]
    """The handler calls this after each write to the client, and after tokens that it holds back."""
    note_cannot_continue: Callable[[], None]
    """The handler calls this if the answer turns out to be of a kind that may not be continued."""


class Handler(Protocol):
    """Knows what to send to a replica for one kind of request, and how to read and count the answer."""

    model: str
    labels: Labels
    reply: Reply

    @property
    def identity(self) -> bytes:
        """A digest of the request, which is the same whenever it is sent again."""

    def demand(self, route: Route) -> Demand:
        """Returns what the request needs, or refuses it if this model cannot take it."""

    async def count_prompt(self, gateway: Gateway, route: Route) -> tuple[Demand, PromptCount]:
        """Returns the demand as a tokenizer corrects it, and the tokens that the scheduler should expect."""

    def upstream_request(self, scheduled: ScheduledRequest, cap: int | None) -> tuple[str, bytes]:
        """Returns the path and the body to send in the next attempt. `cap` stands in for a missing max_tokens."""

    async def relay(self, answer: UpstreamResponse, attempt: Attempt) -> None:
        """Reads the replica's answer into the reply, without finishing that."""

    async def revise(self, body: bytes, refusal: Invalid) -> bytes | None:
        """Returns a body to send in place of one that the replica refused, if a change may cure that."""

    def rewind(self, scheduled: ScheduledRequest) -> bool:
        """After an attempt that ended early, goes back to where another can begin. Returns False if none can."""

    def begin_again(self, model: str, route: Route) -> None:
        """Forgets all attempts, so that another model can give the whole answer, under the name `model`."""

    def count(self) -> TokenCount | None:
        """Returns the tokens of all attempts so far, or None if no replica has produced anything."""

    def attempt_count(self) -> TokenCount:
        """Returns what the replica read and generated in the attempt that was last relayed, however that ended."""

    def usage(self) -> Json:
        """Returns the `usage` that the client is shown, which is empty if no replica has produced anything."""
