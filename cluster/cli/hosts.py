"""The commands of `host`, with which the operator lets machines join."""

import shlex
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Annotated, Any

import typer

from cluster.cli import completion
from cluster.cli.client import Client
from cluster.cli.confirm import Confirm, DryRun, preview_and_apply
from cluster.cli.drain import describe_outcomes
from cluster.cli.output import AsJson, note, say, show_json, show_table
from cluster.common.errors import SlotbookError

host = typer.Typer(help="Let machines join that can only dial out.", no_args_is_help=True)

HostName = Annotated[str, typer.Argument(autocompletion=completion.hosts)]
Trusted = Annotated[
    bool | None, typer.Option("--trusted/--untrusted", help="A trusted host serves every tenant, and can read prompts.")
]
Share = Annotated[int | None, typer.Option(metavar="N", help="It earns this share of what its devices are paid.")]
GpuType = Annotated[
    str | None, typer.Option(metavar="TYPE", help="Confirm its type of GPU, by which prices.gpu_hour prices it.")
]

_NO_TLS = (
    "Other machines can join only over TLS. Start Slotbook with `--tls-port 8443`, or set tls.port and run "
    "`slotbook reload`, and give `join` that port's https URL. This token stays good."
)


@host.command()
def add(
    name: str, trusted: Trusted = None, share_percent: Share = None, gpu_type: GpuType = None, as_json: AsJson = False
) -> None:
    """Add a host, and print the command to run on its machine.

    Unless you say otherwise, it is untrusted and its share is 70%.

    $ slotbook host add lab-1 --trusted --share-percent 0
    $ slotbook host add home-1
    """
    client = Client()
    added = client.post("hosts", name=name, trusted=trusted, share_percent=share_percent, gpu_type=gpu_type)
    show_json(added) if as_json else _show_join_command(client, added)


@host.command("list")
def list_hosts(as_json: AsJson = False) -> None:
    """List the hosts, with what each offers.

    $ slotbook host list
    """
    hosts = Client().get("hosts")["data"]
    if as_json:
        show_json(hosts)
    else:
        headings = ("Name", "State", "Trusted", "Share", "On offer", "Hours", "Engines")
        show_table(headings, map(_row, hosts), empty="There are no hosts. Add one with `slotbook host add NAME`.")
        for warning in chain.from_iterable(map(_warnings, hosts)):
            note(warning)


@host.command("set")
def change(
    name: HostName,
    trusted: Trusted = None,
    share_percent: Share = None,
    gpu_type: GpuType = None,
    as_json: AsJson = False,
) -> None:
    """Change whether a host is trusted, its share, or its confirmed type of GPU.

    $ slotbook host set home-1 --trusted
    $ slotbook host set home-1 --share-percent 80 --gpu-type 'RTX 4090'
    """
    given = {"trusted": trusted, "share_percent": share_percent, "gpu_type": gpu_type}
    if not (changes := {term: value for term, value in given.items() if value is not None}):
        raise SlotbookError("Give --trusted, --untrusted, --share-percent or --gpu-type.")
    changed = Client().patch("hosts", name, **changes)
    show_json(changed) if as_json else say(_describe_terms(changed))


@host.command()
def token(name: HostName, as_json: AsJson = False) -> None:
    """Give a host a new token, and cut off the old one at once.

    $ slotbook host token home-1
    """
    client = Client()
    renewed = client.post("hosts", name, "token")
    show_json(renewed) if as_json else _show_join_command(client, renewed)


@host.command()
def reinstate(name: HostName, as_json: AsJson = False) -> None:
    """Put a host that has failed a check back into the pool.

    $ slotbook host reinstate home-1
    """
    reinstated = Client().delete("hosts", name, "fault")
    show_json(reinstated) if as_json else say(f"Host {name} is in the pool.")


@host.command()
def remove(name: HostName, dry_run: DryRun = False, confirm: Confirm = None, as_json: AsJson = False) -> None:
    """Remove a host, and cut it off at once.

    To let its work finish, run `slotbook drain NAME` first.

    $ slotbook host remove home-1 --dry-run
    $ slotbook host remove home-1
    """
    client = Client()
    preview, apply = partial(client.post, "hosts", name, "removal", "preview"), partial(client.delete, "hosts", name)
    preview_and_apply(preview, partial(describe_outcomes, describe_unmoved=_fate), apply, dry_run, confirm, as_json)
    show_json({"name": name, "removed": True}) if as_json else say(f"Removed the host {name}.")


def _fate(booking: Any) -> str:
    if booking["state"] == "active":
        return "ends now, and only the time served is charged"
    return "fails and is not charged, unless an equal device is free by its start"


def _describe_terms(shown: Any) -> str:
    serves = "trusted, so it serves every tenant" if shown["trusted"] else "untrusted, so it serves those that opt in"
    kind = f" Its GPUs are confirmed as {shown['gpu_type']}." * bool(shown["gpu_type"])
    return f"Host {shown['name']} is {serves}. It earns {shown['share_percent']}% of what its devices are paid.{kind}"


def _warnings(shown: Any) -> Iterator[str]:
    name = shown["name"]
    if shown["fault"]:
        yield f"{name} is out of the pool. {shown['fault']}"
    if shown["devices"] and not (shown["trusted"] or shown["gpu_type"]):
        yield f"{name} gets at most the default price of a GPU, until `slotbook host set {name} --gpu-type TYPE`."
    for model, check in shown["checks"].items():
        if check == "none":
            yield f"{name} serves {model} unchecked, since no trusted engine has answers to compare with."
        elif check == "model_check":
            yield f"{name} gets no hidden checks of {model}, since no trusted engine runs it now."


def _show_join_command(client: Client, shown: Any) -> None:
    url = client.get("tls")["url"]
    note(f"{_describe_terms(shown)}\nRun this on its machine. The token is shown only now.")
    say(f"SLOTBOOK_JOIN_TOKEN={shown['token']} slotbook join {shlex.quote(url or client.url)}")
    if not (url or client.url.startswith("https:")):
        note(_NO_TLS)


def _row(shown: Any) -> tuple[object, ...]:
    offered = Counter(device["type"] for device in shown["devices"] if device["offered"] and device["bookable"])
    return (
        shown["name"],
        shown["state"] + ", drained" * shown["drained"] + ", failed" * bool(shown["fault"]),
        "yes" if shown["trusted"] else "no",
        f"{shown['share_percent']}%",
        ", ".join(f"{count} x {kind}" for kind, count in offered.items()),
        shown["hours"] or ("all" if offered else None),
        len(shown["engines"]),
    )
