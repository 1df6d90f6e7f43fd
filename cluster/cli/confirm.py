"""Shows what a change will do, and makes the change only if it still does that.

The server's preview of a change has a confirmation code. The server refuses the change if that code is out of date,
which is when the price, the terms or the affected bookings differ from what was shown.
"""

import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from cluster.cli.client import ApiError
from cluster.cli.output import note, say, show_json
from cluster.common.errors import SlotbookError

DryRun = Annotated[bool, typer.Option("--dry-run", help="Show what it would do and cost, and stop.")]
Confirm = Annotated[
    str | None, typer.Option(metavar="CODE", help="Only if it still does what the dry run with this code showed.")
]


def preview_and_apply(
    preview: Callable[[], Any],
    describe: Callable[[Any], str],
    apply: Callable[..., Any],
    dry_run: bool,
    code: str | None,
    as_json: bool,
    pinned_options: str = "",
) -> Any:
    """Calls `apply` with the `confirmation` code of what the user was shown, and returns its result.

    A dry run only prints the preview, and ends the command. `code` is that of an earlier dry run; without one, the
    preview is shown first. If the code is out of date, a person is shown the new preview and asked, and a script fails.

    `pinned_options` are those that must be given with the code, because what was typed, such as `--start 'in 2 hours'`,
    would mean something else by then.
    """
    if dry_run:
        shown = preview()
        if as_json:
            show_json(shown)
        else:
            say(describe(shown))
            note(f"To do just this, give {pinned_options}--confirm {shown['confirmation']} in place of --dry-run.")
        raise typer.Exit
    if code is None:
        note(describe(shown := preview()))
        code = shown["confirmation"]
    while True:
        try:
            return apply(confirmation=code)
        except ApiError as refusal:
            if refusal.code != "confirmation_outdated":
                raise
            note(f"{refusal} Now it is this:")
        note(describe(shown := preview()))
        code = shown["confirmation"]
        if not (_can_ask() and typer.confirm("Go on?", err=True)):
            raise SlotbookError(
                f"Nothing was done. To accept that, run it again with {pinned_options}--confirm {code}."
            )


def _can_ask() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()
