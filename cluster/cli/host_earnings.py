"""The commands of `host` that show what hosts have earned, and record payouts to their owners."""

from typing import Annotated, Any

import typer

from cluster.cli.client import Client
from cluster.cli.hosts import HostName
from cluster.cli.output import AsJson, local_time, note, say, show_json, show_table
from cluster.cli.reports import AsCsv, FirstDay, LastDay, fetch_or_export, read_days
from cluster.common.units import format_nanos

_PAID = ("booking", "cancellation", "spot", "batch", "credit", "paid")


def list_accounts(as_json: AsJson = False) -> None:
    """List what each host has earned, been paid and is owed, removed ones too.

    $ slotbook host earnings
    """
    accounts = Client().get_all("host-accounts")
    rows = (
        (
            *(one["name"], one["id"], one["removed_at"] and local_time(one["removed_at"])),
            *(format_nanos(one[f"{name}_nanos"]) for name in ("earned", "paid_out", "owed")),
        )
        for one in accounts
    )
    headings = ("host", "id", "removed", "earned", "paid out", "owed")
    show_json({"data": accounts}) if as_json else show_table(headings, rows, empty="There are no hosts.")


def host_statement(
    name: HostName, first: FirstDay = None, last: LastDay = None, as_csv: AsCsv = False, as_json: AsJson = False
) -> None:
    """Show what a host earned on each day, and its payouts.

    $ slotbook host statement home-1 --from 2030-01-01 --to 2030-01-31
    """
    if statement := fetch_or_export(("hosts", name, "statement"), read_days(first, last), as_csv, as_json):
        show_statement(statement)


def payout(
    name: HostName,
    amount: Annotated[str, typer.Argument(help="What you have paid, such as 12.50.")],
    reference: Annotated[str, typer.Option(help="Such as the transfer's number. The owner sees it.")],
    as_json: AsJson = False,
) -> None:
    """Record that you have paid a host's owner. It moves no money.

    Repeating the command records nothing more.

    $ slotbook host payout home-1 12.50 --reference 'Transfer 2030-01'
    """
    made = Client().post("hosts", name, "payouts", amount=amount, reference=reference)
    show_json(made) if as_json else _show_payout(f"Recorded {made['payout']['id']}, a payout of", made)


def reverse_payout(
    name: HostName, payout_id: Annotated[str, typer.Argument(metavar="ID")], as_json: AsJson = False
) -> None:
    """Take back a payout that was recorded by mistake. The statement then shows both.

    $ slotbook host reverse-payout home-1 payout_0123456789abcdef
    """
    made = Client().post("hosts", name, "payouts", payout_id, "reverse")
    show_json(made) if as_json else _show_payout("Reversed the payout of", made)


def show_statement(statement: Any) -> None:
    """Prints a `HostStatement` from its JSON, for the operator or for the host's owner."""
    lines = (
        (
            line["day"],
            *(format_nanos(line[f"{name}_nanos"]) for name in _PAID),
            *(f"{line['share_percent']}%", format_nanos(line["earned_nanos"])),
        )
        for line in statement["lines"]
    )
    headings = ("day (UTC)", "bookings", "fees", "spot", "batches", "misses", "paid", "share", "earned")
    show_table(headings, lines, empty="Nothing was earned in these days.")
    say("")
    payouts = ((local_time(p["at"]), p["id"], format_nanos(p["nanos"]), p["reference"]) for p in statement["payouts"])
    show_table(("recorded", "payout", "amount", "reference"), payouts, empty="There are no payouts in these days.")
    say("")
    for title, name in {"Owed before": "opening", "Earned": "earned", "Paid out": "paid_out", "Owed": "owed"}.items():
        say(f"{title:<13}{format_nanos(statement[f'{name}_nanos'])}")
    if so_far := statement["accruing_nanos"]:
        say(f"Active bookings have earned {format_nanos(so_far)} so far, which is owed once they end.")


def _show_payout(action: str, made: Any) -> None:
    name, owed = made["account"]["name"], made["account"]["owed_nanos"]
    say(f"{action} {format_nanos(abs(made['payout']['nanos']))} to {name}, which is now owed {format_nanos(owed)}.")
    if owed < 0:
        note(f"That is more than {name} has earned. If it is a mistake, see `slotbook host reverse-payout --help`.")
