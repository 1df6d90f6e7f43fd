"""The `workspace` commands, which start, show, restart and stop what a booking of bare GPUs runs."""

import time
from typing import Annotated, Any

import typer

from cluster.cli.client import Client
from cluster.cli.options import LiveBooking
from cluster.cli.output import AsJson, say, show_json, show_table
from cluster.common.errors import SlotbookError

Parameters = Annotated[
    list[str] | None, typer.Option("--param", metavar="KEY=VALUE", help="A parameter of the workspace.")
]

_STARTS_WITHIN_S = 120

workspace = typer.Typer(no_args_is_help=True, help="Run a notebook server, a container or a job on bare GPUs.")


def read_parameters(assignments: list[str] | None) -> dict[str, str]:
    """Unlike a setting, a parameter may be empty or the word `none`."""
    if malformed := [one for one in assignments or () if "=" not in one]:
        raise SlotbookError(f"{malformed[0]} has no value. Write KEY=VALUE, as in --param script=train.py.")
    return {key.strip(): value for key, _, value in (one.partition("=") for one in assignments or ())}


@workspace.command("list")
def list_workspaces(as_json: AsJson = False) -> None:
    """List the workspaces that you may start, and their parameters.

    $ slotbook workspace list
    """
    offers = Client().get("workspaces")["data"]
    if as_json:
        show_json(offers)
        return
    rows = (
        (offer["name"], offer["description"], "  ".join(map(_describe_parameter, offer["parameters"].items())))
        for offer in offers
    )
    show_table(("name", "description", "parameters"), rows, empty="The operator has defined no workspace for you.")


@workspace.command()
def start(booking: LiveBooking, name: str, param: Parameters = None, as_json: AsJson = False) -> None:
    """Run a workspace while the booking is active, in place of any other.

    $ slotbook workspace start bk_0123456789abcdef train --param script=train.py
    """
    (client := Client()).put("bookings", booking, "workspace", name=name, parameters=read_parameters(param))
    show_once_started(client, booking, as_json)


@workspace.command()
def show(booking: LiveBooking, as_json: AsJson = False) -> None:
    """Show a workspace's state, address and secret.

    $ slotbook workspace show bk_0123456789abcdef
    """
    _show(Client().get("bookings", booking, "workspace"), as_json)


@workspace.command()
def log(
    booking: LiveBooking,
    rank: Annotated[int, typer.Option(help="Which of the booking's nodes, from 0.")] = 0,
    size: Annotated[int, typer.Option("--bytes", help="How much of its end, up to 1 MiB.")] = 65536,
) -> None:
    """Print the end of a workspace's output, during its booking or after it.

    $ slotbook workspace log bk_0123456789abcdef
    """
    text = Client().get("bookings", booking, "workspace", "log", rank=rank, bytes=size)["text"]
    say(text.removesuffix("\n"))


@workspace.command()
def restart(booking: LiveBooking, as_json: AsJson = False) -> None:
    """Stop a workspace, and start it again with a new secret.

    $ slotbook workspace restart bk_0123456789abcdef
    """
    (client := Client()).post("bookings", booking, "workspace", "restart")
    show_once_started(client, booking, as_json)


@workspace.command()
def stop(booking: LiveBooking, as_json: AsJson = False) -> None:
    """Stop a workspace. Its booking goes on, and is still charged.

    $ slotbook workspace stop bk_0123456789abcdef
    """
    _show(Client().delete("bookings", booking, "workspace"), as_json)


def show_once_started(client: Client, booking: str, as_json: bool = False) -> None:
    """Waits for the workspace if its booking is active, but not for as long as a large image may take to pull."""
    until_s = time.monotonic() + _STARTS_WITHIN_S * (client.get("bookings", booking)["state"] == "active")
    while (view := client.get("bookings", booking, "workspace"))["state"] in ("stopping", "waiting", "starting"):
        if time.monotonic() >= until_s:
            break
        time.sleep(0.3)
    _show(view, as_json)
    if view["state"] == "failed" or any(node["exit_code"] for node in view["nodes"]):
        raise typer.Exit(1)


def _show(view: dict[str, Any], as_json: bool) -> None:
    if as_json:
        show_json(view)
        return
    state = f"has {view['state']}" if view["state"] in ("exited", "failed") else f"is {view['state']}"
    say(f"The workspace {view['name'] + ' ' if view['name'] else ''}of {view['booking']} {state}.")
    for label, value in (("Error", view["error"]), ("Address", view["url"]), ("Secret", view["secret"])):
        if value:
            say(f"{label}: {value}")
    rows = ((n["rank"], n["node"], len(n["devices"]), n["state"], n["exit_code"]) for n in view["nodes"])
    show_table(("rank", "node", "gpus", "state", "exit code"), rows, empty="Its nodes have left the cluster.")


def _describe_parameter(named: tuple[str, dict[str, Any]]) -> str:
    name, parameter = named
    default = "" if parameter["default"] is None else f" (default {parameter['default']})"
    return f"{name}={'|'.join(parameter['choices']) or parameter['pattern']}{default}"
