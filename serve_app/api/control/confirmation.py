"""The parameter by which a change is held to its preview."""

from typing import Annotated

from fastapi import Query

Confirmation = Annotated[
    str | None,
    Query(max_length=64, description="From its preview. If that has changed, the code is `confirmation_outdated`"),
]
