"""The commands of `rental`, which show the machines that Slotbook rents and end one."""

from typing import Annotated, Any

import typer

from cluster.cli import completion
from cluster.cli.client import Client
from cluster.cli.output import AsJson, local_time, say, show_json, show_table
from cluster.common.units import format_nanos

rental = typer.Typer(help="See and end the machines that Slotbook rents.", no_args_is_help=True)


@rental.command("list")
def list_rentals(as_json: AsJson = False) -> None:
    """List what is rented and why, and what has ended lately.

    $ slotbook rental list
    """
    found = Client().get("rentals")
    show_json(found) if as_json else _show_rentals(found)


def _show_rentals(found: Any) -> None:
    headings = ("Name", "State", "Flavor", "Begun", "Until", "Cost", "Why", "Ended because")
    show_table(headings, map(_row, found["data"]), empty="Nothing has been rented.")
    for unmet in found["unmet"]:
        say(f"Nothing is rented although {unmet['need']}. {unmet['refusal']}")
    if found["max_spend_nanos"] is None:
        say("Renting is off, since the configuration has no `rent`.")
    else:
        committed, cap = format_nanos(found["committed_nanos"]), format_nanos(found["max_spend_nanos"])
        say(f"{committed} of {cap} is spent or committed.")


@rental.command()
def end(name: Annotated[str, typer.Argument(autocompletion=completion.hosts)], as_json: AsJson = False) -> None:
    """Drain a rented machine, and then stop it.

    $ slotbook rental end rent-5f0c2a9e-41d7b3c8
    """
    ended = Client().delete("rentals", name)
    show_json(ended) if as_json else say(f"The rental {ended['name']} is {ended['state']}.")


def _row(one: Any) -> tuple[object, ...]:
    times = local_time(one["begun_at"]), local_time(one["ended_at"] or one["timeout_at"])
    return (
        one["name"],
        one["state"],
        one["flavor"],
        *times,
        format_nanos(one["cost_nanos"]),
        one["why"],
        one["end_reason"],
    )
