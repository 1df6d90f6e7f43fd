"""The commands that print reports: `statement`, `usage`, `earnings`, `accounts` and `audit`."""

import math
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from statistics import fmean
from typing import Annotated, Any
from zoneinfo import ZoneInfo

import typer

from cluster.cli import completion, times
from cluster.cli.client import Client
from cluster.cli.options import OnlyKey, OnlyTag, OnlyTenant, OnlyUser, TimeZone, listed
from cluster.cli.output import AsJson, local_time, note, say, show_json, show_table
from cluster.common.clock import utc_now
from cluster.common.units import format_duration, format_nanos, format_size

AsCsv = Annotated[bool, typer.Option("--csv", help="Print CSV, for a spreadsheet.")]
FirstDay = Annotated[str | None, typer.Option("--from", help="The first day, in UTC.")]
LastDay = Annotated[str | None, typer.Option("--to", help="The last day, which is included.")]
_GPU_USE_ROWS = 12
RecentBooking = Annotated[str, typer.Argument(metavar="ID", autocompletion=completion.recent_bookings)]


def statement(
    booking_id: RecentBooking, timezone: TimeZone = None, as_csv: AsCsv = False, as_json: AsJson = False
) -> None:
    """Show what a booking promised, delivered and cost.

    $ slotbook statement bk_0123456789abcdef
    """
    if not (report := fetch_or_export(("bookings", booking_id, "statement"), {}, as_csv, as_json)):
        return
    zone, promised, delivered = times.zone_named(timezone), report["promised"], report["delivered"]
    what = (
        f"a seat of {promised['streams']} x {promised['tokens_per_s']:g} tokens/s"
        if promised["streams"]
        else "a device"
    )
    is_bare, whose = report["kind"] == "bare", f"for {report['tenant']}"
    title = f"bare GPUs {whose}" if is_bare else f"{what} {whose} on {report['model']}"
    say(f"{report['id']}: {title}, {report['state']}")
    say(f"Promised   {times.show_window(promised, zone)}")
    if promised["prompt_tokens"]:
        size = "prompts of {prompt_tokens:,} tokens, {requests_per_minute:g} a minute".format(**promised)
        say(f"           {size}, with a first token in {promised['first_token_s']:g} s")
    say(f"Active     {times.show_window(delivered, zone) if delivered['start'] else 'never'}")
    tokens = "{input_tokens} input and {output_tokens} output tokens".format(**delivered)
    say(f"Delivered  {_format_seconds(delivered['seconds'])} of service{'' if is_bare else ', ' + tokens}")
    for number, sentence in enumerate(report["summary"] or ["Not measured yet." if is_bare else "None."]):
        say(f"{'' if number else 'GPU use' if is_bare else 'Requests':<11}{sentence}")
    if periods := report.get("gpu_use"):
        say("")
        show_table(("from", "busy", "memory"), _gpu_use_rows(periods, zone), empty="")
    if advice := report["advice"]:
        flags = "--streams {streams} --prompt-tokens {prompt_tokens} --requests-per-minute {requests_per_minute:g}"
        say(f"Next time  {advice['text']}")
        say(f"           Book it with --tokens-per-s {promised['tokens_per_s']:g} {flags.format(**advice)}")
    say("")
    rows = [
        (line["text"], line["seconds"] and _format_seconds(line["seconds"]), format_nanos(line["nanos"]))
        for line in report["lines"]
    ]
    total = ("Charged", _format_seconds(delivered["seconds"]), format_nanos(report["charged_nanos"]))
    show_table(("item", "time", "amount"), [*rows, total], empty="")
    if report["overrun_nanos"]:
        say(f"Requests that ran on after its end cost {format_nanos(report['overrun_nanos'])} more, at spot prices.")
    for text in report["notes"]:
        say(text)


def usage(
    tenant: OnlyTenant = None,
    model: Annotated[str | None, typer.Option(help="Only this model's.", autocompletion=completion.models)] = None,
    key: OnlyKey = None,
    member: Annotated[str | None, typer.Option(help="Only this member's.")] = None,
    user: OnlyUser = None,
    tag: OnlyTag = None,
    first: FirstDay = None,
    last: LastDay = None,
    by: Annotated[
        list[str] | None,
        typer.Option(
            "--by",
            "--group-by",
            help="Any of tenant, member, key, model, tier, day, user, tag, and tags for each combination of them.",
            show_default="tenant,model,tier",
        ),
    ] = None,
    as_csv: AsCsv = False,
    as_json: AsJson = False,
) -> None:
    """Show tokens and charges.

    $ slotbook usage --by key,day --from yesterday --csv
    """
    by = _lowered(by) or ["tenant", "model", "tier"]
    query: dict[str, object] = {
        "tenant": tenant,
        "model": model,
        "member": member,
        "key": key,
        "user": user,
        "tag": tag,
    }
    query |= {"group_by": by, **read_days(first, last)}
    if not (report := fetch_or_export(("usage",), query, as_csv, as_json)):
        return

    def columns(part: Any) -> tuple[object, ...]:
        tokens = (part[f"{kind}_tokens"] for kind in ("input", "cached_input", "output"))
        return part["requests"], *tokens, format_nanos(part["charged_nanos"])

    for group in (group for group in report["groups"] if group["key_name"]):
        group["group"]["key"] += f" ({group['key_name']})"
    _show_groups(report, by, ("requests", "input tokens", "cached", "output tokens", "charged"), columns)
    if "tag" in by and sum(group["requests"] for group in report["groups"]) > report["requests"]:
        note("A request is in the row of each of its tags, and in the total once. With --by tags the rows add up.")
    if report["balance_nanos"] is not None:
        say(f"Balance: {format_nanos(report['balance_nanos'])}")


def earnings(
    node: Annotated[str | None, typer.Option(help="Only this node's.", autocompletion=completion.nodes)] = None,
    first: FirstDay = None,
    last: LastDay = None,
    by: Annotated[
        list[str] | None,
        typer.Option("--by", "--group-by", help="Any of node, device and day.", show_default="node,device"),
    ] = None,
    as_csv: AsCsv = False,
    as_json: AsJson = False,
) -> None:
    """Show what the hardware earned, how busy it was, and what providers, rent and hosts cost.

    $ slotbook earnings --by node
    """

    def columns(part: Any) -> tuple[object, ...]:
        names = ("booking", "spot", "earned", "provider_charged", "provider_cost", "rent", "host_share")
        amounts = (format_nanos(part[f"{name}_nanos"]) for name in names)
        shares = (f"{part[f'{name}_percent']:.1f}%" if part["known_s"] else None for name in ("booked", "busy"))
        return *shares, part["requests"], *amounts

    by = _lowered(by) or ["node", "device"]
    if report := fetch_or_export(
        ("earnings",), {"node": node, "group_by": by, **read_days(first, last)}, as_csv, as_json
    ):
        amounts = ("bookings", "spot", "earned", "charged on provider", "provider cost", "rent", "hosts' share")
        headings = ("booked", "busy", "requests", *amounts)
        _show_groups(report, by, headings, columns)


def accounts(tenant: OnlyTenant = None, as_csv: AsCsv = False, as_json: AsJson = False) -> None:
    """Show the double-entry accounts.

    Each tenant's sum to zero.

    $ slotbook accounts --tenant search
    """
    if report := fetch_or_export(("accounts",), {"tenant": tenant}, as_csv, as_json):
        amounts: dict[str, dict[str, str]] = {}
        for account in report["data"]:
            amounts.setdefault(account["tenant"], {})[account["account"]] = format_nanos(account["nanos"])
        rows = [(name, *by_account.values()) for name, by_account in amounts.items()]
        show_table(("tenant", *next(iter(amounts.values()), ())), rows, empty="No tenants yet.")


def audit(
    limit: Annotated[int, typer.Option(min=1, max=1000, help="How many entries.")] = 50,
    before: Annotated[int | None, typer.Option(min=0, help="Only those older than the entry with this id.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show who changed what, newest first.

    $ slotbook audit --limit 20
    """
    page = Client().get("audit", limit=limit, before=before)
    if as_json:
        show_json(page)
        return
    rows = ((e["id"], local_time(e["at"]), e["by_name"], e["by"], e["summary"]) for e in page["data"])
    show_table(("id", "when", "who", "key", "what"), rows, empty="No entries.")
    if page["has_more"]:
        note(f"For older ones, add --before {page['data'][-1]['id']}")


def _lowered(names: list[str] | None) -> list[str]:
    return [name.lower() for name in listed(names) or ()]


def fetch_or_export(path: Sequence[str], query: dict[str, Any], as_csv: bool, as_json: bool) -> Any:
    """Returns a report for the caller to print as a table. With --csv or --json it prints it and returns None."""
    if as_csv and as_json:
        raise typer.BadParameter("Choose one of --csv and --json.")
    if as_csv:
        return Client().print_csv(*path, **query)
    report = Client().get(*path, **query)
    return show_json(report) if as_json else report


def read_days(first: str | None, last: str | None) -> dict[str, object]:
    days = (times.read_day(text, ZoneInfo("UTC"), utc_now(), prefer="past") for text in (first, last))
    return dict(zip(("from", "to"), days, strict=True))


def _format_seconds(seconds: float) -> str:
    return format_duration(timedelta(seconds=seconds))


def _show_groups(
    report: Any, by: Sequence[str], headings: Sequence[str], columns: Callable[[Any], tuple[object, ...]]
) -> None:
    """Prints a row for each of a report's groups, and a total if there are several. `columns` gives the numbers."""
    by = list(dict.fromkeys(by))
    rows = [(*group["group"].values(), *columns(group)) for group in report["groups"]]
    total = [("total", *[" "] * (len(by) - 1), *columns(report))] if len(rows) > 1 else []
    show_table((*by, *headings), [*rows, *total], empty="Nothing has been used yet.")


def _gpu_use_rows(periods: list[Any], zone: ZoneInfo) -> Iterator[tuple[str, str | None, str | None]]:
    """Joins neighbouring periods, so that the table fits on a screen."""
    size = math.ceil(len(periods) / _GPU_USE_ROWS)
    for joined in (periods[first : first + size] for first in range(0, len(periods), size)):
        percents = [one["utilization_percent"] for one in joined if one["utilization_percent"] is not None]
        memory = max(one["memory_bytes"] or 0 for one in joined)
        busy = f"{fmean(percents):.0f}%" if percents else None
        yield local_time(joined[0]["start"], zone), busy, format_size(memory) if memory else None
