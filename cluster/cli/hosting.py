"""The commands of a host's owner: `join`, and `hosting`, which controls a `join` that runs on this machine."""

import time
from pathlib import Path
from typing import Annotated

import platformdirs
import typer

from cluster.cli.host_earnings import show_statement
from cluster.cli.options import TimeZone
from cluster.cli.output import AsJson, note, say, show_json
from cluster.common.errors import SlotbookError
from cluster.common.paths import Paths
from cluster.host.folder import HostFolder, Wish

HostDir = Annotated[
    Path | None, typer.Option(help="Where the token is kept.", show_default="~/.local/share/slotbook-host")
]
Now = Annotated[bool, typer.Option("--now", help="Do not wait for bookings. They move, or are cut short.")]

_POLL_INTERVAL_S = 0.2

hosting = typer.Typer(no_args_is_help=True, help="Control the `slotbook join` that runs on this machine.")


def join(
    url: Annotated[str | None, typer.Argument(help="The cluster's. Without it, join as last time.")] = None,
    hours: Annotated[
        list[str] | None, typer.Option(help="Such as 'mon-fri 19:00-08:00'. Repeat it for more.", show_default="all")
    ] = None,
    timezone: TimeZone = None,
    devices: Annotated[
        list[str] | None, typer.Option(help="GPUs by nvidia-smi's numbers or UUIDs, and cpu.", show_default="all")
    ] = None,
    allow: Annotated[
        list[str] | None,
        typer.Option(help="One flag of an engine, or engine-args, engine-env, local-paths, hub-token or media-urls."),
    ] = None,
    disk: Annotated[str | None, typer.Option(help="The most that models may take.", show_default="200GiB")] = None,
    simulate: Annotated[int | None, typer.Option(min=0, max=64, help="Use this many simulated 24 GiB GPUs.")] = None,
    state_dir: HostDir = None,
) -> None:
    """Offer this machine to a cluster, by dialling out.

    The token is taken from SLOTBOOK_JOIN_TOKEN or asked for, and is remembered. Ctrl+C drains and stops.

    $ slotbook join https://gpus.example.com:8443
    $ slotbook join https://gpus.example.com:8443 --devices 1 --hours 'mon-fri 19:00-08:00' --hours weekends
    $ slotbook join
    """
    from cluster.cli.join import JoinOptions, run

    run(JoinOptions(url, hours, timezone, devices, allow, disk, simulate), _paths(state_dir))


@hosting.command()
def status(state_dir: HostDir = None) -> None:
    """Show what runs here, what is booked, and what it has earned.

    $ slotbook hosting status
    """
    if not (summary := _joined(state_dir).summary()):
        raise SlotbookError("`slotbook join` is not running.")
    say("\n".join(summary.lines))


@hosting.command()
def statement(state_dir: HostDir = None, as_json: AsJson = False) -> None:
    """Show what this host earned on each of the last 92 days, and its payouts.

    $ slotbook hosting statement
    """
    if not (found := (folder := HostFolder(_paths(state_dir).state)).statement()):
        raise SlotbookError(f"{folder.path} has no statement. Run `slotbook join`, or give its --state-dir.")
    if not folder.summary():
        note("`slotbook join` is not running, so this is the last statement that it got.")
    show_json(found) if as_json else show_statement(found)


@hosting.command()
def pause(now: Now = False, state_dir: HostDir = None) -> None:
    """Take nothing new, and wait until the devices are free. Ctrl+C leaves the pause on.

    $ slotbook hosting pause
    $ slotbook hosting pause --now
    """
    folder = _joined(state_dir)
    _wish_and_wait(folder, "pause", now)
    say("The host is paused, and its devices are free. `slotbook hosting resume` offers them again.")


@hosting.command()
def resume(state_dir: HostDir = None) -> None:
    """Offer the devices again.

    $ slotbook hosting resume
    """
    (folder := _joined(state_dir)).wish(set())
    say("The host is on offer again." if folder.summary() else "It will be on offer once you run `slotbook join`.")


@hosting.command()
def leave(now: Now = False, state_dir: HostDir = None) -> None:
    """Drain, leave the cluster for good, and forget the token.

    $ slotbook hosting leave
    """
    _wish_and_wait(folder := _joined(state_dir), "leave", now)
    if folder.settings():
        raise SlotbookError("The cluster has not been told yet. Run `slotbook join`, which does that and then exits.")
    say("This machine has left the cluster.")


def _paths(state_dir: Path | None) -> Paths:
    """A host's models are kept apart, so that the cluster can neither load nor evict those of its owner."""
    paths = Paths.find(state_dir or platformdirs.user_data_path("slotbook-host"))
    paths.models = paths.cache / "hosted-models"
    return paths


def _joined(state_dir: Path | None) -> HostFolder:
    folder = HostFolder(_paths(state_dir).state)
    if not (folder.settings() or folder.summary()):
        raise SlotbookError(f"No host has joined from {folder.path}. Give the --state-dir that `slotbook join` has.")
    return folder


def _wish_and_wait(folder: HostFolder, wish: Wish, now: bool) -> None:
    """Waits until a paused host is empty, or `join` has ended, and shows each thing that it waits for once."""
    wishes: set[Wish] = {wish, "now"} if now else {wish}
    folder.wish(wishes)
    shown: tuple[str, ...] = ()
    while summary := folder.summary():
        if summary.wishes == wishes:
            if summary.is_empty and wish == "pause":
                return
            for line in (line for line in summary.lines if line not in shown):
                note(line)
            shown = summary.lines
        if wish not in folder.wishes() and folder.settings():
            raise SlotbookError("Another command has undone this before it had finished.")
        time.sleep(_POLL_INTERVAL_S)
