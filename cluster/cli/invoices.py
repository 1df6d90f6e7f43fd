"""The command `invoice`, which shows invoices, makes adjustments and closes months."""

from datetime import timedelta
from functools import partial
from typing import Annotated, Any
from zoneinfo import ZoneInfo

import typer

from cluster.cli.client import Client
from cluster.cli.confirm import Confirm, DryRun, preview_and_apply
from cluster.cli.options import OnlyTenant
from cluster.cli.output import AsJson, local_time, note, say, show_json, show_table
from cluster.cli.reports import AsCsv, fetch_or_export
from cluster.cli.tenants import OwnOrNamedTenant, TenantName
from cluster.common.text import one_line
from cluster.common.units import format_duration, format_nanos

invoice = typer.Typer(help="Each tenant's bill for each month.", no_args_is_help=True)

Month = Annotated[str | None, typer.Option(help="Such as 2030-01.", show_default="the last that has ended")]


@invoice.command("list")
def list_invoices(
    month: Month = None, tenant: OnlyTenant = None, as_csv: AsCsv = False, as_json: AsJson = False
) -> None:
    """List a month's invoices. The CSV has all their lines.

    $ slotbook invoice list --month 2030-01 --csv
    """
    month = month or _last_month()
    if page := fetch_or_export(("invoices",), {"month": month, "tenant": tenant}, as_csv, as_json):
        rows = (
            (
                *(one["month"], one["tenant"], one["cost_centre"], "closed" if one["closed_at"] else "draft"),
                *("prepaid" if one["prepaid"] else "metered", format_nanos(one["rounded_nanos"])),
            )
            for one in page["data"]
        )
        show_table(("month", "tenant", "cost centre", "status", "billing", "total"), rows, empty=f"None for {month}.")


@invoice.command("show")
def show_invoice(
    tenant: OwnOrNamedTenant = None, month: Month = None, as_csv: AsCsv = False, as_json: AsJson = False
) -> None:
    """Show one invoice, or its draft while the month is open.

    $ slotbook invoice show search --month 2030-01
    """
    if not (tenant := tenant or Client().own_tenant()):
        raise typer.BadParameter("Name the tenant.")
    month = month or _last_month()
    if as_csv:
        return list_invoices(month, tenant, as_csv, as_json)
    shown = Client().get("tenants", tenant, "invoices", month)
    if as_json:
        return show_json(shown)
    zone = ZoneInfo(shown["timezone"])
    centre = f", cost centre {one_line(shown['cost_centre'])}" if shown["cost_centre"] else ""
    say(f"{'Invoice' if shown['closed_at'] else 'Draft invoice'} of {tenant} for {shown['month']}{centre}")
    say(f"From {local_time(shown['start'], zone)} until {local_time(shown['end'], zone)}\n")
    rows = [(_text(line), _quantity(line), format_nanos(line["rounded_nanos"])) for line in shown["lines"]]
    total = (f"Total {shown['currency'] or ''}", " ", format_nanos(shown["rounded_nanos"]))
    show_table(("item", "quantity", "amount"), [*rows, total], empty="")
    if shown["total_nanos"] != shown["rounded_nanos"]:
        say(f"Before rounding, the total is {format_nanos(shown['total_nanos'])}.")
    if shown["prepaid"]:
        added, left = (format_nanos(shown[f"{name}_nanos"]) for name in ("credit_added", "balance"))
        say(f"It is paid from credit, of which {added} was added and {left} was left.")
    return None


@invoice.command("adjust")
def adjust(
    tenant: TenantName,
    reason: Annotated[str, typer.Option(help="The invoice shows it.")],
    charge: Annotated[str | None, typer.Option(metavar="AMOUNT", help="Charge the tenant this much.")] = None,
    refund: Annotated[str | None, typer.Option(metavar="AMOUNT", help="Give the tenant this much back.")] = None,
    month: Annotated[str | None, typer.Option(help="An open month.", show_default="the present one")] = None,
    as_json: AsJson = False,
) -> None:
    """Charge or refund a tenant, on an invoice that is still open.

    $ slotbook invoice adjust search --refund 12.50 --reason 'The outage on the 14th'
    """
    made = Client().post("tenants", tenant, "adjustments", charge=charge, refund=refund, reason=reason, month=month)
    if as_json:
        return show_json(made)
    action = "Charged" if made["nanos"] > 0 else "Refunded"
    return say(f"{action} {tenant} {format_nanos(abs(made['nanos']))}, on its invoice for {made['month']}.")


@invoice.command("close")
def close_month(
    month: Annotated[str, typer.Argument(help="Such as 2030-01.")],
    dry_run: DryRun = False,
    confirm: Confirm = None,
    as_json: AsJson = False,
) -> None:
    """Close a month for good, with any earlier ones that are open.

    $ slotbook invoice close 2030-01 --dry-run
    """

    def describe(closing: Any) -> str:
        form = "Closes {month} in {timezone}, with {invoices} invoices for {total} in all."
        return "\n".join(form.format(**one, total=format_nanos(one["total_nanos"])) for one in closing["months"])

    close = partial(Client().post, "months", month, "close")
    closed = preview_and_apply(partial(close, "preview"), describe, close, dry_run, confirm, as_json)
    if as_json:
        return show_json(closed)
    say(f"Closed {closed['month']}.")
    return note(f"To export its invoices, run: slotbook invoice list --month {closed['month']} --csv")


def _last_month() -> str:
    """Returns the last month that has ended, or the present one if it is the first."""
    return str(Client().get("months")["data"][-2:][0]["month"])


def _text(line: Any) -> str:
    return f"{line['text']}{' (from an earlier month)' * line['late']}"


def _quantity(line: Any) -> str:
    if line["kind"] == "tokens":
        return "{input_tokens:,} in ({cached_input_tokens:,} cached), {output_tokens:,} out".format(**line)
    return format_duration(timedelta(milliseconds=abs(line["time_ms"]))) if line["time_ms"] else " "
