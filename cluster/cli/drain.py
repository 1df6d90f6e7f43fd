"""The command `drain`, which takes a node off sale and waits for its work to move away."""

import time
from collections.abc import Callable
from datetime import tzinfo
from functools import partial
from typing import Annotated, Any

import typer

from cluster.cli import completion
from cluster.cli.client import Client
from cluster.cli.confirm import Confirm, DryRun, preview_and_apply
from cluster.cli.output import AsJson, local_time, note, say, show_json
from cluster.common.errors import SlotbookError

_POLL_INTERVAL_S = 0.5


def drain(
    node: Annotated[
        str, typer.Argument(help="Its name, as `slotbook status` shows it.", autocompletion=completion.nodes)
    ],
    undo: Annotated[bool, typer.Option("--undo", help="Put its devices back on sale.")] = False,
    wait: Annotated[bool, typer.Option(help="Wait until nothing runs there. Ctrl+C leaves the drain on.")] = True,
    dry_run: DryRun = False,
    confirm: Confirm = None,
    as_json: AsJson = False,
) -> None:
    """Take a node off sale and move its work away.

    $ slotbook drain node-1 --dry-run
    $ slotbook drain node-1
    $ slotbook drain node-1 --undo
    """
    if undo and (dry_run or confirm):
        raise SlotbookError("Undoing a drain moves nothing, so it takes no --dry-run or --confirm.")
    client = Client()
    if undo:
        found = client.delete("nodes", node, "drain")
    else:
        post = partial(client.post, "nodes", node, "drain")
        found = preview_and_apply(partial(post, "preview"), _describe_drain, post, dry_run, confirm, as_json)
        found = _wait_until_drained(client, found) if wait else found
    show_json(found) if as_json else say(describe_node(found))


def describe_node(node: Any) -> str:
    """Describes a node's state, what its drain waits for, and the bookings that cannot leave it."""
    stranded = (
        f"Booking {b['id']} of {b['tenant']}, from {local_time(b['start'])}, has no equal device to move to."
        for b in node["stranded"]
    )
    return "\n    ".join([f"Node {node['name']} is {node['state']}.", *node["waiting_for"], *stranded])


def describe_outcomes(preview: Any, describe_unmoved: Callable[[Any], str], zone: tzinfo | None = None) -> str:
    """Gives a line for each booking that maintenance or a drain moves, or has to leave where it is."""
    outcomes = [(booking, f"moves to {', '.join(booking['devices'])}") for booking in preview["moved"]]
    outcomes += [(booking, describe_unmoved(booking)) for booking in preview["affected"]]
    lines = (
        f"Booking {b['id']} of {b['tenant']} for {b['model'] or 'bare GPUs'}, {local_time(b['start'], zone)} to "
        f"{local_time(b['end'], zone)}, {outcome}."
        for b, outcome in outcomes
    )
    return "\n".join(lines) or "It affects no booking."


def _describe_drain(preview: Any) -> str:
    def describe_unmoved(booking: Any) -> str:
        is_active = booking["state"] == "active"
        return "is served there until it can move, or ends" if is_active else "has no equal device to move to"

    return describe_outcomes(preview, describe_unmoved)


def _wait_until_drained(client: Client, node: Any) -> Any:
    """Polls a node until it is drained, and shows each thing that it waits for once."""
    last_shown: list[str] = []
    while node["state"] == "draining":
        for reason in node["waiting_for"]:
            if reason not in last_shown:
                note(reason)
        last_shown = node["waiting_for"]
        time.sleep(_POLL_INTERVAL_S)
        node = client.get("nodes", node["name"])
    if node["state"] != "drained":
        raise SlotbookError(f"The drain of {node['name']} was undone before it had finished.")
    return node
