"""slotbook book, bookings, cancel, usage"""

import time
from typing import Annotated, Any

import typer

from cluster.cli.client import Client
from cluster.cli.output import AsJson, local_time, note, say, show_json, show_table
from cluster.errors import SlotbookError
from cluster.units import format_nanos

OnlyTenant = Annotated[str | None, typer.Option(help="Only this tenant's.")]


def book(
    model: str,
    duration: Annotated[str, typer.Option(help="Such as 30m, 1h30m or '2 hours'.")],
    tenant: Annotated[str | None, typer.Option(help="For the operator: whose booking it is.")] = None,
    wait: Annotated[bool, typer.Option(help="Wait until it is active.")] = True,
    as_json: AsJson = False,
) -> None:
    """Book a whole device, from now: slotbook book smol --duration 30m --tenant acme"""
    client = Client()
    booking = client.post("bookings", kind="gpu", model=model, duration=duration, tenant=tenant)
    if wait:
        note(f"Booked {booking['id']} for {format_nanos(booking['price_nanos'])}. Its time starts once it is active.")
        booking = _until_started(client, booking)
    show_json(booking) if as_json else _show([booking])
    if booking["state"] in ("failed", "cancelled"):
        raise SlotbookError(f"The booking is {booking['state']}. {booking['reason'] or ''}")


def bookings(tenant: OnlyTenant = None, as_json: AsJson = False) -> None:
    """List bookings."""
    found = Client().get_all("bookings", tenant=tenant)
    show_json({"data": found}) if as_json else _show(found)


def cancel(booking_id: str, as_json: AsJson = False) -> None:
    """End a booking now, and pay for the time used: slotbook cancel bk_0123456789abcdef"""
    booking = Client().delete("bookings", booking_id)
    show_json(booking) if as_json else _show([booking])


def usage(
    tenant: OnlyTenant = None,
    model: Annotated[str | None, typer.Option(help="Only this model's.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show tokens and charges. A booking's charge grows while it runs."""
    report = Client().get("usage", tenant=tenant, model=model, group_by=["tenant", "model", "tier"])
    if as_json:
        show_json(report)
        return

    def figures(part: Any) -> tuple[object, ...]:
        return part["requests"], part["input_tokens"], part["output_tokens"], format_nanos(part["charged_nanos"])

    rows = [(*group["group"].values(), *figures(group)) for group in report["groups"]]
    show_table(
        ("tenant", "model", "tier", "requests", "input tokens", "output tokens", "charged"),
        [*rows, ("total", " ", " ", *figures(report))] if len(rows) > 1 else rows,
        empty="Nothing has been used yet.",
    )
    if report["balance_nanos"] is not None:
        say(f"Balance: {format_nanos(report['balance_nanos'])}")


def _until_started(client: Client, booking: Any) -> Any:
    while booking["state"] in ("scheduled", "loading", "verifying"):
        time.sleep(0.2)
        booking = client.get("bookings", booking["id"])
    return booking


def _show(found: list[Any]) -> None:
    rows = (
        (
            *(b["id"], b["tenant"], b["model"], b["state"], local_time(b["start"]), local_time(b["end"])),
            *(format_nanos(b["charged_nanos"]), ", ".join(b["devices"])),
        )
        for b in found
    )
    headings = ("booking", "tenant", "model", "state", "start", "end", "charged", "devices")
    show_table(headings, rows, empty="No bookings yet.")
    for failed in (booking for booking in found if booking["reason"] and len(found) > 1):
        say(f"{failed['id']}: {failed['reason']}")
