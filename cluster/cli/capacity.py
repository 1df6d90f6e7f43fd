"""The commands `capacity`, for the limits on bookings, and `maintenance`, for taking devices out of service."""

from datetime import timedelta
from functools import partial
from typing import Annotated, Any
from zoneinfo import ZoneInfo

import typer

from cluster.cli import completion, times
from cluster.cli.client import Client
from cluster.cli.confirm import Confirm, DryRun, preview_and_apply
from cluster.cli.drain import describe_outcomes
from cluster.cli.options import HowLong, Start, TimeZone, assigned, listed
from cluster.cli.output import AsJson, local_time, say, show_json, show_table
from cluster.common.clock import utc_now
from cluster.common.units import format_duration

capacity = typer.Typer(help="The limits on bookings. Each change makes a new version.")
maintenance = typer.Typer(help="Devices that are out of service for a time.", no_args_is_help=True)

_DURATION_LIMITS = ("furthest_start", "longest_booking", "shortest_booking", "cancel_notice")


@capacity.callback(invoke_without_command=True)
def show_capacity(
    context: typer.Context,
    version: Annotated[int | None, typer.Option(help="Show this earlier version.")] = None,
    as_json: AsJson = False,
) -> None:
    if context.invoked_subcommand is None:
        profile = Client().get("capacity", version=version)
        show_json(profile) if as_json else _show_capacity(profile)


@capacity.command("set")
def set_capacity(limits: Annotated[list[str], typer.Argument(metavar="KEY=VALUE...")], as_json: AsJson = False) -> None:
    """Change limits; `none` gives the default.

    $ slotbook capacity set gpus_at_once=4 longest_booking=none
    """
    profile = Client().patch("capacity", **assigned(limits, "gpus_at_once=4"))
    show_json(profile) if as_json else _show_capacity(profile)


@maintenance.command()
def add(
    devices: Annotated[
        list[str],
        typer.Argument(help="Ids of devices, or names of nodes.", autocompletion=completion.devices_and_nodes),
    ],
    duration: HowLong,
    start: Start = None,
    reason: str | None = None,
    timezone: TimeZone = None,
    dry_run: DryRun = False,
    confirm: Confirm = None,
    as_json: AsJson = False,
) -> None:
    """Block devices.

    $ slotbook maintenance add node-1 --start 'saturday 6:00' --duration 2h
    """
    zone = times.zone_named(timezone)
    window: dict[str, Any] = {"start": times.read_start(start, zone, utc_now()), "duration": duration}
    post = partial(Client().post, "maintenance", devices=listed(devices), reason=reason, **window)
    preview, describe = partial(post, dry_run=True), partial(_describe_maintenance, zone=zone)
    pinned = times.pin_start(start, window["start"])
    block = preview_and_apply(preview, describe, post, dry_run, confirm, as_json, pinned)
    show_json(block) if as_json else say(block["id"])


@maintenance.command("list")
def list_maintenance(timezone: TimeZone = None, as_json: AsJson = False) -> None:
    """List the maintenance to come, with the bookings that it affects.

    $ slotbook maintenance list --timezone Europe/Berlin
    """
    blocks = Client().get_all("maintenance")
    if as_json or not blocks:
        show_json({"data": blocks}) if as_json else say("No maintenance is planned.")
        return
    for block in blocks:
        say(f"{block['id']}: {_describe_maintenance(block, times.zone_named(timezone))}")


@maintenance.command()
def remove(
    maintenance_id: Annotated[str, typer.Argument(autocompletion=completion.maintenance)], as_json: AsJson = False
) -> None:
    """Call it off, or end it early.

    $ slotbook maintenance remove mnt_0123456789abcdef
    """
    Client().delete("maintenance", maintenance_id)
    show_json({"id": maintenance_id, "removed": True}) if as_json else say(f"Removed {maintenance_id}.")


def _show_capacity(profile: Any) -> None:
    by = "the configuration" if profile["set_by"] == "ledger" else profile["set_by"]
    say(f"Version {profile['version']}, set by {by} at {local_time(profile['set_at'])}")
    rows = (
        (key, format_duration(timedelta(seconds=value)) if value and key in _DURATION_LIMITS else value)
        for key, value in profile.items()
        if key not in ("version", "set_at", "set_by")
    )
    show_table(("limit", "value"), rows, empty="")


def _describe_maintenance(block: Any, zone: ZoneInfo) -> str:
    reason = f" ({block['reason']})" if block["reason"] else ""
    outcomes = describe_outcomes(block, lambda booking: "stays; time lost is not charged", zone)
    return f"{', '.join(block['devices'])}{reason}\n{times.show_window(block, zone)}\n{outcomes}"
