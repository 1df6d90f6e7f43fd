"""slotbook drain"""

import time
from typing import Annotated, Any

import typer

from cluster.cli import completion
from cluster.cli.client import Client
from cluster.cli.output import AsJson, local_time, note, say, show_json
from cluster.errors import SlotbookError

_ASK_EVERY_S = 0.5


def drain(
    node: Annotated[
        str, typer.Argument(help="Its name, as `slotbook status` shows it.", autocompletion=completion.nodes)
    ],
    undo: Annotated[bool, typer.Option("--undo", help="Put its devices back on sale.")] = False,
    wait: Annotated[bool, typer.Option(help="Until nothing runs there. Ctrl+C leaves the drain on.")] = True,
    as_json: AsJson = False,
) -> None:
    """Take a node off sale and move its work away.

    $ slotbook drain node-1
    $ slotbook drain node-1 --undo
    """
    client = Client()
    found = client.delete("nodes", node, "drain") if undo else client.post("nodes", node, "drain")
    if wait and not undo:
        found = _until_drained(client, found)
    show_json(found) if as_json else say(describe_node(found))


def describe_node(node: Any) -> str:
    stranded = (
        f"Booking {b['id']} of {b['tenant']}, from {local_time(b['start'])}, has no equal device to move to."
        for b in node["stranded"]
    )
    return "\n    ".join([f"Node {node['name']} is {node['state']}.", *node["waiting_for"], *stranded])


def _until_drained(client: Client, node: Any) -> Any:
    said: list[str] = []
    while node["state"] == "draining":
        for reason in node["waiting_for"]:
            if reason not in said:
                note(reason)
        said = node["waiting_for"]
        time.sleep(_ASK_EVERY_S)
        node = client.get("nodes", node["name"])
    if node["state"] != "drained":
        raise SlotbookError(f"The drain of {node['name']} was undone before it had finished.")
    return node
