"""What differs between kinds of run: what is sent to the replica, and how its answer is read and counted."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import aiohttp

from cluster.common.errors import Refusal
from cluster.protocol.snapshot import Route
from serve_app.scheduler.request import ScheduledRequest

Headers = list[tuple[bytes, bytes]]


@dataclass(frozen=True)
class Demand:
    """What a request asks of a replica and of a balance, as far as that can be known beforehand."""

    slots: int
    input_tokens: int
    """An estimate."""
    input_bytes: int
    """A token is at least a byte, so only a template can make more tokens than this."""
    most_input_tokens: int
    max_tokens: int | None
    """For each slot."""
    conversation: int | None = None
    can_continue: bool = False
    unsuitable: frozenset[str] = frozenset()
    """The replicas whose dialect cannot honour one of its fields."""


class Count(NamedTuple):
    input_tokens: int
    output_tokens: int
    estimated: bool
    delivered: bool
    """Some of it has gone to the client, even if the run now fails."""
    cached_tokens: int = 0
    """Of the input."""
    repeated_tokens: int = 0
    """Prefilled for its later pieces, at the operator's cost."""


@dataclass(frozen=True)
class Delivery:
    headers: Headers
    is_paced: bool
    """A seat gets no more than its rate."""
    after_write: Callable[[], None]
    cannot_continue: Callable[[], None]
    """The answer turns out to hold more than text."""


class Exchange(Protocol):
    @property
    def model(self) -> str: ...

    def demand(self, route: Route) -> Demand:
        """Refuses a request that this model cannot take."""

    def identity(self) -> bytes:
        """The same whenever it is sent again."""

    def ask(self, ticket: ScheduledRequest, cap: int | None) -> tuple[str, bytes]:
        """The path and the body to send for the next piece. `cap` stands in for a missing max_tokens."""

    async def relay(self, answer: aiohttp.ClientResponse, ticket: ScheduledRequest, delivery: Delivery) -> None:
        """All of the answer but its last byte."""

    def rewind(self, ticket: ScheduledRequest) -> bool:
        """After a piece that ended early: back to where another can begin, if there is such a place."""

    def count(self) -> Count | None:
        """None until the replica has produced something."""

    async def keep_alive(self) -> None: ...

    async def finish(self) -> None: ...

    async def break_off(self, refusal: Refusal) -> None:
        """Raises the refusal if it can still be the answer's status."""
