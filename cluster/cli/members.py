"""The commands `member`, with which a tenant's admins manage its people."""

import os
from base64 import b64encode
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from cluster.cli.client import Client
from cluster.cli.confirm import Confirm, DryRun, preview_and_apply
from cluster.cli.options import TimeZone
from cluster.cli.output import AsJson, local_time, note, say, show_json, show_table
from cluster.cli.tenants import (
    Budget,
    Concurrency,
    Expires,
    Models,
    OwnOrNamedTenant,
    Rpm,
    TenantName,
    Tpm,
    describe_ending,
    describe_rates,
    format_amounts,
    read_limits,
    tenant_or_own,
)
from cluster.common.errors import SlotbookError

member = typer.Typer(help="The people in a tenant, each with limits of their own.", no_args_is_help=True)

Member = Annotated[str, typer.Argument(metavar="MEMBER", help="An address, a login or an id.")]
Name = Annotated[str | None, typer.Option(help="The person's full name.")]
Role = Annotated[str | None, typer.Option(help="member, or admin, who sees and manages the whole tenant.")]
Booking = Annotated[bool | None, typer.Option("--booking/--no-booking", help="Allow or deny booking.")]

_MOST_SHOWN = 10


@member.command("add")
def add_member(
    tenant: TenantName,
    who: Member,
    name: Name = None,
    role: Role = None,
    booking: Booking = None,
    expires: Expires = None,
    models: Models = None,
    budget: Budget = None,
    rpm: Rpm = None,
    tpm: Tpm = None,
    concurrency: Concurrency = None,
    timezone: TimeZone = None,
    as_json: AsJson = False,
) -> None:
    """Add a member, and print their first key, once.

    $ slotbook member add search student001@example.org --budget 5
    """
    limits = read_limits(expires, models, budget, (rpm, tpm, concurrency), timezone)
    added = Client().post("tenants", tenant, "members", member=who, name=name, role=role, may_book=booking, **limits)
    if as_json:
        show_json(added)
        return
    note(f"Added {added['member']} to {tenant}. Keep the key now: it cannot be shown again.")
    say(added["key"])


@member.command("set")
def set_member(
    tenant: TenantName,
    who: Member,
    name: Name = None,
    role: Role = None,
    booking: Booking = None,
    expires: Expires = None,
    models: Models = None,
    budget: Budget = None,
    rpm: Rpm = None,
    tpm: Tpm = None,
    concurrency: Concurrency = None,
    timezone: TimeZone = None,
    as_json: AsJson = False,
) -> None:
    """Change a member's role or limits; `none` lifts one.

    $ slotbook member set search student001@example.org --budget 10 --booking
    """
    changes = read_limits(expires, models, budget, (rpm, tpm, concurrency), timezone)
    changes |= {k: value for k, value in {"name": name, "role": role, "may_book": booking}.items() if value is not None}
    changed = Client().patch("tenants", tenant, "members", who, **changes)
    show_json(changed) if as_json else _show_members([changed])


@member.command("list")
def list_members(tenant: OwnOrNamedTenant = None, as_json: AsJson = False) -> None:
    """List the members, with what each has spent this month.

    $ slotbook member list search
    """
    client = Client()
    members = client.get_all("tenants", tenant_or_own(client, tenant), "members")
    show_json({"data": members}) if as_json else _show_members(members)


@member.command("remove")
def remove_member(
    tenant: TenantName, who: Member, dry_run: DryRun = False, confirm: Confirm = None, as_json: AsJson = False
) -> None:
    """End a member's keys and own bookings. Their usage stays.

    $ slotbook member remove search student001@example.org --dry-run
    """
    client, path = Client(), ("tenants", tenant, "members", who)
    preview, remove = partial(client.post, *path, "remove", "preview"), partial(client.delete, *path)
    removed = preview_and_apply(preview, describe_ending, remove, dry_run, confirm, as_json)
    show_json(removed) if as_json else _show_members([removed])


@member.command("import")
def import_roster(
    tenant: TenantName,
    roster: Annotated[Path, typer.Argument(help="CSV or xlsx, as a course system or a spreadsheet saves it.")],
    keys: Annotated[
        Path | None, typer.Option(help="A new file for the new members' keys.", show_default="TENANT-keys.csv")
    ] = None,
    column: Annotated[str | None, typer.Option(help="The heading of the column that names the members.")] = None,
    remove_absent: Annotated[
        bool, typer.Option("--remove-absent", help="Remove the members whom it lacks, but for admins.")
    ] = False,
    booking: Booking = None,
    expires: Expires = None,
    models: Models = None,
    budget: Budget = None,
    rpm: Rpm = None,
    tpm: Tpm = None,
    concurrency: Concurrency = None,
    timezone: TimeZone = None,
    dry_run: DryRun = False,
    confirm: Confirm = None,
    as_json: AsJson = False,
) -> None:
    """Add the people on a roster, and save their keys in a file.

    The limits that you give apply to everyone on it.

    $ slotbook member import search roster.csv --budget 5 --no-booking --dry-run
    """
    client, keys = Client(), keys or Path(f"{tenant}-keys.csv")
    body = read_limits(expires, models, budget, (rpm, tpm, concurrency), timezone)
    body |= {"file": b64encode(roster.read_bytes()).decode(), "remove_absent": remove_absent}
    body |= {name: value for name, value in {"column": column, "may_book": booking}.items() if value is not None}
    preview = partial(client.send, "tenants", tenant, "roster", "preview", body=body)

    def apply(confirmation: str) -> Any:
        send = partial(client.send, "tenants", tenant, "roster", body=body, confirmation=confirmation)
        if not preview()["added"]:
            return send()
        # The keys are shown only once, so the file must be known to be writable before they are made.
        try:
            file = open(keys, "xb", opener=partial(os.open, mode=0o600))  # noqa: SIM115
        except FileExistsError:
            raise SlotbookError(f"{keys} exists, so nothing was imported. Name a new file with --keys.") from None
        try:
            with file:
                file.write((done := send())["keys_csv"].encode())
        finally:
            if not keys.stat().st_size:
                keys.unlink()
        return done

    pinned = f"--expires {body['expires_at']} " if body.get("expires_at") else ""
    done = preview_and_apply(preview, _describe_import, apply, dry_run, confirm, as_json, pinned)
    done["keys_file"] = str(keys) if done.pop("keys_csv") else None
    if as_json:
        show_json(done)
    elif done["keys_file"]:
        say(f"Saved the new keys in {keys}. They cannot be shown again. Hand them out, and then delete the file.")
    else:
        say("Done." if done["changed"] or done["removed"] else "Nothing changed.")


def _describe_import(shown: Any) -> str:
    changed = [f"{name} ({', '.join(fields)})" for name, fields in shown["changed"].items()]
    absent = "To remove" if shown["removed"] else "Not on the roster, and kept"
    lists = {
        "To add": shown["added"],
        "To change": changed,
        "To become admins": shown["admins"],
        absent: shown["absent"],
    }
    lines = [f"Members are named by the column {shown['column']}."]
    for what, names in lists.items():
        if names:
            rest = f" and {len(names) - _MOST_SHOWN} more" if len(names) > _MOST_SHOWN else ""
            lines.append(f"{what} ({len(names)}): {', '.join(names[:_MOST_SHOWN])}{rest}")
    lines += [f"Unchanged: {shown['unchanged']}"] if shown["unchanged"] else []
    return "\n".join([*lines, *([describe_ending(shown)] if shown["removed"] else [])])


def _show_members(members: list[Any]) -> None:
    rows = (
        (
            *(m["member"], m["name"], m["role"], m["state"], "yes" if m["may_book"] else "no", m["keys"]),
            *(*format_amounts(m, "month", "monthly_budget"), describe_rates(m), ", ".join(m["models"] or ())),
            (m["expires_at"] and local_time(m["expires_at"])),
        )
        for m in members
    )
    headings = (
        "member",
        "name",
        "role",
        "state",
        "may book",
        "keys",
        "this month",
        "budget",
        "rates",
        "models",
        "expires",
    )
    show_table(headings, rows, empty="No members yet.")
