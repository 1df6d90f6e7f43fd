"""What differs between kinds of run: what is sent to the replica, and how its answer is read and counted."""

from dataclasses import dataclass
from typing import Protocol

import aiohttp

from cluster.errors import Refusal
from cluster.ledger.messages import Replica, Route
from serve_app.admission.member import Ticket

Headers = list[tuple[bytes, bytes]]


@dataclass(frozen=True)
class Count:
    input_tokens: int
    output_tokens: int
    estimated: bool
    delivered: bool
    """Some of it has gone to the client, even if the run now fails."""


class Exchange(Protocol):
    @property
    def model(self) -> str: ...

    @property
    def slots(self) -> int: ...

    def check_against(self, route: Route) -> None: ...

    def most_tokens(self, context: int) -> tuple[int, int]:
        """Input and output at the worst."""

    def ask(self, replica: Replica) -> tuple[str, bytes]:
        """The path and the body to send."""

    async def relay(self, answer: aiohttp.ClientResponse, ticket: Ticket, headers: Headers) -> None:
        """All of the answer but its last byte."""

    def count(self) -> Count | None:
        """None until the replica has produced something."""

    async def finish(self) -> None: ...

    async def break_off(self, refusal: Refusal) -> None:
        """Raises the refusal if it can still be the answer's status."""
