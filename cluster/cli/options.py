"""The options and arguments that several commands take, and helpers that read their values."""

from pathlib import Path
from typing import Annotated

import typer

from cluster.cli import completion
from cluster.common.errors import SlotbookError

NONE = "none"
"""A user types this word in place of a limit to lift the limit."""

ConfigFile = Annotated[Path | None, typer.Option(help="A YAML file. The default serves one small model.")]
StateDir = Annotated[
    Path | None, typer.Option(help="Where the ledger is kept.", show_default="~/.local/share/slotbook")
]
OnlyTenant = Annotated[str | None, typer.Option(help="Only this tenant's.", autocompletion=completion.tenants)]
OnlyKey = Annotated[
    str | None, typer.Option(help="Only those of the key with this id.", autocompletion=completion.keys)
]
OnlyUser = Annotated[str | None, typer.Option(help="Only the requests that named this `user`.")]
OnlyTag = Annotated[str | None, typer.Option(help="Only the requests with this tag.")]
Start = Annotated[
    str | None, typer.Option(help="Such as 'tomorrow 14:00', 'in 2 hours' or 2030-01-31T14:00.", show_default="now")
]
TimeZone = Annotated[
    str | None,
    typer.Option(
        help="For times typed and shown, such as Europe/Berlin.",
        show_default="this machine's",
        autocompletion=completion.zones,
    ),
]
HowLong = Annotated[str, typer.Option(help="Such as 90m, 1h30m, 1.5h or '2 hours'.")]
ModelName = Annotated[str, typer.Argument(autocompletion=completion.models)]
LiveBooking = Annotated[str, typer.Argument(autocompletion=completion.live_bookings)]


def unless_none(text: str) -> str | None:
    """Returns the text, or None if it is the word `none`."""
    return None if text.strip().lower() == NONE else text


def assigned(assignments: list[str], example: str) -> dict[str, str | None]:
    """Reads arguments of the form KEY=VALUE. The value `none` gives None."""
    if malformed := [one for one in assignments if not one.partition("=")[2]]:
        raise SlotbookError(f"{malformed[0]} has no value. Write KEY=VALUE, as in {example}.")
    return {key.strip(): unless_none(value) for key, _, value in (one.partition("=") for one in assignments)}


def listed(values: list[str] | None) -> list[str] | None:
    """Flattens an option that may be repeated and may also hold several values with commas between them."""
    return [item.strip() for value in values for item in value.split(",") if item.strip()] if values else None
