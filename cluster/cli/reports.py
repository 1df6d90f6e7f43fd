"""slotbook statement, usage, earnings, accounts"""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Annotated, Any
from zoneinfo import ZoneInfo

import typer

from cluster.booking.statement import INTERRUPTIONS_SUMMARY, SPEED_SUMMARY
from cluster.cli import completion, times
from cluster.cli.client import Client
from cluster.cli.options import OnlyTenant, TimeZone, listed
from cluster.cli.output import AsJson, say, show_json, show_table
from cluster.common.clock import utc_now
from cluster.common.units import format_duration, format_nanos

AsCsv = Annotated[bool, typer.Option("--csv", help="Print CSV, for a spreadsheet.")]
FirstDay = Annotated[str | None, typer.Option("--from", help="The first day, in UTC.")]
LastDay = Annotated[str | None, typer.Option("--to", help="The last day, which is included.")]
RecentBooking = Annotated[str, typer.Argument(metavar="ID", autocompletion=completion.recent_bookings)]


def statement(
    booking_id: RecentBooking, timezone: TimeZone = None, as_csv: AsCsv = False, as_json: AsJson = False
) -> None:
    """Show what a booking promised, delivered and cost.

    $ slotbook statement bk_0123456789abcdef
    """
    if not (report := _fetch(("bookings", booking_id, "statement"), {}, as_csv, as_json)):
        return
    zone, promised, delivered = times.zone_named(timezone), report["promised"], report["delivered"]
    what = (
        f"a seat of {promised['streams']} x {promised['tokens_per_s']:g} tokens/s"
        if promised["streams"]
        else "a device"
    )
    say(f"{report['id']}: {what} for {report['tenant']} on {report['model']}, {report['state']}")
    say(f"Promised   {times.show_window(promised, zone)}")
    say(f"Active     {times.show_window(delivered, zone) if delivered['start'] else 'never'}")
    runs = "{requests} requests, {input_tokens} input and {output_tokens} output tokens".format(**delivered)
    say(f"Delivered  {_time(delivered['seconds'])} of service, {runs}")
    if delivered["tokens_per_s"] is not None:
        say(f"Speed      {SPEED_SUMMARY.format(**delivered, promised=promised['tokens_per_s'])}")
    if delivered.get("interrupted_requests"):
        say(f"Lost       {INTERRUPTIONS_SUMMARY.format(**delivered)}")
    say("")
    rows = [
        (line["text"], line["seconds"] and _time(line["seconds"]), format_nanos(line["nanos"]))
        for line in report["lines"]
    ]
    total = ("Charged", _time(delivered["seconds"]), format_nanos(report["charged_nanos"]))
    show_table(("item", "time", "amount"), [*rows, total], empty="")
    if report["overrun_nanos"]:
        say(f"Requests that ran on after its end cost {format_nanos(report['overrun_nanos'])} more, at spot prices.")
    for text in report["notes"]:
        say(text)


def usage(
    tenant: OnlyTenant = None,
    model: Annotated[str | None, typer.Option(help="Only this model's.", autocompletion=completion.models)] = None,
    key: Annotated[
        str | None, typer.Option(help="Only those of the key with this id.", autocompletion=completion.keys)
    ] = None,
    first: FirstDay = None,
    last: LastDay = None,
    by: Annotated[
        list[str] | None,
        typer.Option(
            "--by", "--group-by", help="Of tenant, key, model, tier and day.", show_default="tenant,model,tier"
        ),
    ] = None,
    as_csv: AsCsv = False,
    as_json: AsJson = False,
) -> None:
    """Show tokens and charges.

    $ slotbook usage --by key,day --from yesterday --csv
    """
    by = _lowered(by) or ["tenant", "model", "tier"]
    query = {"tenant": tenant, "model": model, "key": key, "group_by": by, **_days(first, last)}
    if not (report := _fetch(("usage",), query, as_csv, as_json)):
        return

    def figures(part: Any) -> tuple[object, ...]:
        return part["requests"], part["input_tokens"], part["output_tokens"], format_nanos(part["charged_nanos"])

    for group in (group for group in report["groups"] if group["key_name"]):
        group["group"]["key"] += f" ({group['key_name']})"
    _show_groups(report, by, ("requests", "input tokens", "output tokens", "charged"), figures)
    if report["balance_nanos"] is not None:
        say(f"Balance: {format_nanos(report['balance_nanos'])}")


def earnings(
    node: Annotated[str | None, typer.Option(help="Only this node's.", autocompletion=completion.nodes)] = None,
    first: FirstDay = None,
    last: LastDay = None,
    by: Annotated[
        list[str] | None,
        typer.Option("--by", "--group-by", help="Of node, device and day.", show_default="node,device"),
    ] = None,
    as_csv: AsCsv = False,
    as_json: AsJson = False,
) -> None:
    """Show what the hardware earned, and how busy it was.

    $ slotbook earnings --by node
    """

    def figures(part: Any) -> tuple[object, ...]:
        amounts = (format_nanos(part[f"{name}_nanos"]) for name in ("booking", "spot", "earned"))
        shares = (f"{part[f'{name}_percent']:.1f}%" if part["known_s"] else None for name in ("booked", "busy"))
        return *shares, part["requests"], *amounts

    by = _lowered(by) or ["node", "device"]
    if report := _fetch(("earnings",), {"node": node, "group_by": by, **_days(first, last)}, as_csv, as_json):
        _show_groups(report, by, ("booked", "busy", "requests", "bookings", "spot", "earned"), figures)


def accounts(tenant: OnlyTenant = None, as_csv: AsCsv = False, as_json: AsJson = False) -> None:
    """Show the double-entry accounts.

    Each tenant's sum to zero.

    $ slotbook accounts --tenant search
    """
    if report := _fetch(("accounts",), {"tenant": tenant}, as_csv, as_json):
        amounts: dict[str, dict[str, str]] = {}
        for account in report["data"]:
            amounts.setdefault(account["tenant"], {})[account["account"]] = format_nanos(account["nanos"])
        rows = [(name, *its.values()) for name, its in amounts.items()]
        show_table(("tenant", *next(iter(amounts.values()), ())), rows, empty="No tenants yet.")


def _lowered(names: list[str] | None) -> list[str]:
    return [name.lower() for name in listed(names) or ()]


def _fetch(path: Sequence[str], query: dict[str, Any], as_csv: bool, as_json: bool) -> Any:
    """None if it has been printed already, for a script."""
    if as_csv and as_json:
        raise typer.BadParameter("Choose one of --csv and --json.")
    if as_csv:
        return Client().print_csv(*path, **query)
    report = Client().get(*path, **query)
    return show_json(report) if as_json else report


def _days(first: str | None, last: str | None) -> dict[str, object]:
    days = (times.read_day(text, ZoneInfo("UTC"), utc_now(), prefer="past") for text in (first, last))
    return dict(zip(("from", "to"), days, strict=True))


def _time(seconds: float) -> str:
    return format_duration(timedelta(seconds=seconds))


def _show_groups(
    report: Any, by: Sequence[str], headings: Sequence[str], figures: Callable[[Any], tuple[object, ...]]
) -> None:
    by = list(dict.fromkeys(by))
    rows = [(*group["group"].values(), *figures(group)) for group in report["groups"]]
    total = [("total", *[" "] * (len(by) - 1), *figures(report))] if len(rows) > 1 else []
    show_table((*by, *headings), [*rows, *total], empty="Nothing has been used yet.")
