"""The commands for the waitlist: `waitlist` and `withdraw`, and what `book --waitlist` does."""

from datetime import timedelta
from functools import partial
from typing import Annotated, Any
from zoneinfo import ZoneInfo

import typer

from cluster.cli import completion, times
from cluster.cli.client import Client
from cluster.cli.confirm import preview_and_apply
from cluster.cli.options import OnlyTenant, TimeZone
from cluster.cli.output import AsJson, local_time, note, say, show_json, show_table
from cluster.common.units import format_duration, format_nanos

Waitlist = Annotated[bool, typer.Option("--waitlist", help="If there is no room, wait for some.")]
Deadline = Annotated[str | None, typer.Option(help="Take or wait for the earliest window that ends by this time.")]
Notice = Annotated[str | None, typer.Option(help="Book it from the waitlist at least this long before its start.")]
MaxPrice = Annotated[str | None, typer.Option(help="The most to pay, such as 12.50.", show_default="today's price")]


def waitlist(
    tenant: OnlyTenant = None,
    waiting: Annotated[bool, typer.Option("--waiting", help="Only those that still wait.")] = False,
    timezone: TimeZone = None,
    as_json: AsJson = False,
) -> None:
    """List the bookings that wait for room, and what became of recent ones.

    $ slotbook waitlist --waiting --tenant search
    """
    found = Client().get_all("waitlist", tenant=tenant, waiting=waiting or None, limit=1000)
    show_json({"data": found}) if as_json else _show(found[::-1], times.zone_named(timezone))


def withdraw(
    entry_id: Annotated[str, typer.Argument(autocompletion=completion.waiting_entries)], as_json: AsJson = False
) -> None:
    """Take an entry off the waitlist. That costs nothing.

    $ slotbook withdraw wait_0123456789abcdef
    """
    entry = Client().delete("waitlist", entry_id)
    show_json(entry) if as_json else _show([entry], None)


def join(body: dict[str, Any], zone: ZoneInfo, dry_run: bool, code: str | None, as_json: bool, pinned: str) -> None:
    post = partial(Client().post, "waitlist", **body)
    describe = partial(_describe_preview, zone=zone)
    entry = preview_and_apply(partial(post, "preview"), describe, post, dry_run, code, as_json, pinned)
    show_json(entry) if as_json else _show([entry], zone)
    if entry["state"] == "waiting":
        note(f"It is booked as soon as there is room. `slotbook withdraw {entry['id']}` takes it back.")


def _describe_preview(preview: Any, zone: ZoneInfo) -> str:
    if quote := preview["quote"]:
        price = f"{format_nanos(quote['price_nanos'])}, on {quote['gpu_type'] or 'a provider'}"
        return f"When   {times.show_window(quote, zone)}\nPrice  {price}\nThere is room, so it need not wait."
    between = " and ".join(times.show_time(preview[edge], zone) for edge in ("start", "deadline"))
    return (
        f"When   {_length(preview)} between {between}\n"
        f"Price  At most {format_nanos(preview['max_price_nanos'])}, and nothing while it waits\n"
        f"Waits  Until {times.show_time(preview['waits_until'], zone)}"
    )


def _length(entry: Any) -> str:
    return format_duration(timedelta(seconds=entry["duration_s"]))


def _show(found: list[Any], zone: ZoneInfo | None) -> None:
    def row(e: Any) -> tuple[object, ...]:
        kind = f"bare x {e['gpus']:g}" if e["kind"] == "bare" else e["kind"]
        window, price = (
            (local_time(e[edge], zone) for edge in ("start", "deadline")),
            format_nanos(e["max_price_nanos"]),
        )
        return e["id"], e["tenant"], e["model"], kind, e["state"], _length(e), *window, price, e["booking"]

    headings = ("entry", "tenant", "model", "kind", "state", "duration", "from", "deadline", "at most", "booking")
    show_table(headings, map(row, found), empty="Nothing is on the waitlist.")
    for entry in found:
        if why := entry["reason"] or (
            entry["hindrance"] and f"It cannot be booked now. {entry['hindrance']['message']}"
        ):
            say(f"{entry['id']}: {why}")
