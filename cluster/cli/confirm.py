"""Shows what a change will do, and makes it only as it was shown."""

import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from cluster.cli.client import Refused
from cluster.cli.output import note, say, show_json
from cluster.common.errors import SlotbookError

DryRun = Annotated[bool, typer.Option("--dry-run", help="Show what it would do and cost, and stop.")]
Confirm = Annotated[
    str | None, typer.Option(metavar="CODE", help="Only if it still does what the dry run with this code showed.")
]


def show_dry_run(preview: Any, describe: Callable[[Any], str], *, as_json: bool, pinned: str = "") -> None:
    """`pinned` has the options that must go with the code, since what was typed would mean something else by then."""
    if as_json:
        show_json(preview)
    else:
        say(describe(preview))
        note(f"To do just this, give {pinned}--confirm {preview['confirmation']} in place of --dry-run.")


def carry_out(
    preview: Callable[[], Any],
    describe: Callable[[Any], str],
    change: Callable[[str], Any],
    code: str | None,
    pinned: str = "",
) -> Any:
    """Sends `change` the code of what was shown: by an earlier dry run if there is a `code`, or else just now."""
    if code is None:
        note(describe(shown := preview()))
        code = shown["confirmation"]
    while True:
        try:
            return change(code)
        except Refused as refusal:
            if refusal.code != "confirmation_outdated":
                raise
            note(f"{refusal} Now it is this:")
        note(describe(shown := preview()))
        code = shown["confirmation"]
        if not (_can_ask() and typer.confirm("Go on?", err=True)):
            raise SlotbookError(f"Nothing was done. To accept that, run it again with {pinned}--confirm {code}.")


def _can_ask() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()
