"""slotbook tenant, slotbook key"""

from contextlib import suppress
from functools import partial
from typing import Annotated, Any

import typer

from cluster.cli import completion, times
from cluster.cli.client import Client
from cluster.cli.confirm import Confirm, DryRun, carry_out, show_dry_run
from cluster.cli.options import NONE, TimeZone, listed, unless_none
from cluster.cli.output import AsJson, local_time, note, one_line, say, show_json, show_table
from cluster.common.clock import utc_now
from cluster.common.errors import SlotbookError
from cluster.common.units import format_duration, format_nanos, parse_duration

tenant = typer.Typer(help="Teams that book devices and use models.", no_args_is_help=True)
key = typer.Typer(help="API keys.", no_args_is_help=True)

_RATES = {"requests_per_minute": "requests/min", "tokens_per_minute": "tokens/min", "concurrency": "at once"}

Name = Annotated[str, typer.Argument(autocompletion=completion.tenants)]
Whose = Annotated[
    str | None, typer.Argument(help="With a tenant's key, its own by default.", autocompletion=completion.tenants)
]
KeyId = Annotated[str, typer.Argument(autocompletion=completion.keys)]
Budget = Annotated[str | None, typer.Option(help="The most to spend in each calendar month.")]
Expires = Annotated[str | None, typer.Option(help="Such as 30d or 2030-01-31T18:00.")]
Models = Annotated[
    list[str] | None,
    typer.Option("--model", help="A model that it may use.", show_default="all", autocompletion=completion.models),
]
Rpm = Annotated[str | None, typer.Option("--requests-per-minute", "--rpm", metavar="N", help="The most requests.")]
Tpm = Annotated[str | None, typer.Option("--tokens-per-minute", "--tpm", metavar="N", help="Input and output.")]
Concurrency = Annotated[str | None, typer.Option(metavar="N", help="The most requests running or waiting at once.")]
Role = Annotated[
    str,
    typer.Option(
        callback=lambda role: role.lower(), help="tenant, operator, or reader, who sees everything and changes nothing."
    ),
]


@tenant.command("create")
def create_tenant(
    name: str,
    credit: Annotated[str | None, typer.Option(help="Make it prepaid, with this much to spend.")] = None,
    budget: Budget = None,
    as_json: AsJson = False,
) -> None:
    """Create a tenant.

    $ slotbook tenant create search --credit 100
    """
    created = Client().post("tenants", name=name, credit=credit, monthly_budget=budget)
    show_json(created) if as_json else _show_tenants([created])


@tenant.command("credit")
def add_credit(name: Name, amount: str, as_json: AsJson = False) -> None:
    """Add to a prepaid tenant's balance.

    $ slotbook tenant credit search 25.50
    """
    credited = Client().post("tenants", name, "credits", amount=amount)
    show_json(credited) if as_json else _show_tenants([credited])


@tenant.command("budget")
def set_budget(name: Name, amount: str, as_json: AsJson = False) -> None:
    """Set a monthly budget, or `none`.

    $ slotbook tenant budget search 500
    """
    changed = Client().patch("tenants", name, monthly_budget=unless_none(amount))
    show_json(changed) if as_json else _show_tenants([changed])


@tenant.command("weight")
def set_weight(name: Name, weight: float, as_json: AsJson = False) -> None:
    """Give it a larger or smaller share when spot requests queue.

    The default is 1.

    $ slotbook tenant weight search 2
    """
    changed = Client().patch("tenants", name, weight=weight)
    show_json(changed) if as_json else _show_tenants([changed])


@tenant.command("show")
def show_tenant(name: Name, as_json: AsJson = False) -> None:
    """Show one tenant's balance and budget.

    A tenant may see its own.

    $ slotbook tenant show search
    """
    found = Client().get("tenants", name)
    show_json(found) if as_json else _show_tenants([found])


@tenant.command("list")
def list_tenants(as_json: AsJson = False) -> None:
    """List the tenants.

    $ slotbook tenant list
    """
    tenants = Client().get_all("tenants")
    show_json({"data": tenants}) if as_json else _show_tenants(tenants)


@tenant.command()
def feed(
    name: Whose = None,
    revoke: Annotated[bool, typer.Option("--revoke", help="End its address, and make no other.")] = False,
    as_json: AsJson = False,
) -> None:
    """Print an address at which calendar apps can read its bookings.

    It is shown once, needs no key, and ends the earlier one.

    $ slotbook tenant feed search
    $ slotbook tenant feed search --revoke
    """
    client = Client()
    if not (name := name or client.own_tenant()):
        raise typer.BadParameter("Name the tenant.")
    answer = client.delete("tenants", name, "feed") if revoke else client.post("tenants", name, "feed")
    if as_json:
        show_json(answer)
    elif revoke:
        say(f"{name} has no calendar feed now.")
    else:
        note(f"Whoever has this address can read the bookings of {name}. Keep it now: it cannot be shown again.")
        say(answer["url"])


@key.command("create")
def create_key(
    tenant: Whose = None,
    name: Annotated[str | None, typer.Option(help="A label, to tell keys apart.")] = None,
    role: Role = "tenant",
    expires: Expires = None,
    models: Models = None,
    budget: Budget = None,
    rpm: Rpm = None,
    tpm: Tpm = None,
    concurrency: Concurrency = None,
    timezone: TimeZone = None,
    as_json: AsJson = False,
) -> None:
    """Create a key and print it, once.

    $ export OPENAI_API_KEY=$(slotbook key create search)
    $ slotbook key create search --name ci --expires 30d --model smol --budget 20
    $ slotbook key create --role reader --name prometheus
    """
    client = Client()
    if role == "tenant" and tenant is None:
        tenant = client.own_tenant()
    if (role == "tenant") != (tenant is not None):
        raise typer.BadParameter("Name a tenant, or give --role operator or --role reader; not both.")
    limits = _limits(expires, models, budget, timezone) | _rates(rpm, tpm, concurrency)
    if tenant is None:
        created = client.post("keys", role=role, name=name, **limits)
    else:
        created = client.post("tenants", tenant, "keys", name=name, **limits)
    if as_json:
        show_json(created)
        return
    until = f", until {local_time(created['expires_at'])}" if created["expires_at"] else ""
    note(f"Made key {created['id']} for {tenant or f'the {role}'}{until}. Keep it now: it cannot be shown again.")
    say(created["key"])


@key.command("limit")
def limit_key(
    key_id: KeyId,
    expires: Expires = None,
    models: Models = None,
    budget: Budget = None,
    rpm: Rpm = None,
    tpm: Tpm = None,
    concurrency: Concurrency = None,
    timezone: TimeZone = None,
    as_json: AsJson = False,
) -> None:
    """Change a key's limits; `none` lifts one.

    $ slotbook key limit key_0123456789abcdef --budget 20 --rpm none
    """
    changed = Client().patch(
        "keys", key_id, **_limits(expires, models, budget, timezone) | _rates(rpm, tpm, concurrency)
    )
    show_json(changed) if as_json else _show_keys([changed])


@key.command("list")
def list_keys(tenant: Whose = None, role: Role = "tenant", as_json: AsJson = False) -> None:
    """List keys, without their secrets.

    $ slotbook key list search
    """
    keys = Client().get_all("keys", tenant=tenant, role=role)
    show_json({"data": keys}) if as_json else _show_keys(keys)


@key.command("revoke")
def revoke_key(
    key_id: KeyId,
    keep_made: Annotated[
        bool, typer.Option("--keep-made", help="Keep the operators' and readers' keys that it made.")
    ] = False,
    dry_run: DryRun = False,
    confirm: Confirm = None,
    as_json: AsJson = False,
) -> None:
    """Revoke a key by its id, and the keys that it made.

    Tenants' keys that an operator made are only shown.

    $ slotbook key revoke key_0123456789abcdef
    $ slotbook key revoke key_0123456789abcdef --dry-run
    """
    client = Client()
    preview = partial(client.post, "keys", key_id, "revoke", "preview", query={"keep_made": keep_made})
    if dry_run:
        show_dry_run(preview(), _describe_revocation, as_json=as_json)
        return
    revoke = partial(client.delete, "keys", key_id, keep_made=keep_made)
    revoked = carry_out(preview, _describe_revocation, lambda code: revoke(confirmation=code), confirm)
    show_json(revoked) if as_json else _show_keys([revoked])


def _describe_revocation(preview: Any) -> str:
    def describe(k: Any) -> str:
        return one_line(f"{k['id']} ({k['tenant'] or k['role']}: {k['name'] or 'unnamed'}) by {k['created_by_name']}")

    lines = [f"Ends with it: {describe(k)}" for k in preview["ended"]]
    lines += [f"Goes on working: {describe(k)}" for k in preview["kept"]]
    return "\n".join(lines) or "No key that it made is still in use."


def _limits(expires: str | None, models: list[str] | None, budget: str | None, timezone: str | None) -> dict[str, Any]:
    limits: dict[str, Any] = {}
    if expires is not None:
        with suppress(ValueError):
            expires = f"in {format_duration(parse_duration(expires))}"
        at = unless_none(expires) and times.read_time(expires, times.zone_named(timezone), utc_now())
        if not at and unless_none(expires) is not None:
            raise SlotbookError("The key would have expired already. Give a later time, or revoke it.")
        limits["expires_at"] = at and at.isoformat()
    if models:
        limits["models"] = None if models == [NONE] else listed(models)
    if budget is not None:
        limits["monthly_budget"] = unless_none(budget)
    return limits


def _rates(*typed: str | None) -> dict[str, Any]:
    return {name: unless_none(text) for name, text in zip(_RATES, typed, strict=True) if text is not None}


def _amounts(owner: Any, *names: str) -> list[str | None]:
    return [None if owner[f"{name}_nanos"] is None else format_nanos(owner[f"{name}_nanos"]) for name in names]


def _show_tenants(tenants: list[Any]) -> None:
    rows = (
        (
            t["name"],
            "prepaid" if t["prepaid"] else "metered",
            *_amounts(t, "balance", "available", "month", "monthly_budget"),
            f"{t['weight']:g}",
        )
        for t in tenants
    )
    show_table(
        ("tenant", "billing", "balance", "after bookings", "this month", "budget", "weight"),
        rows,
        empty="No tenants yet.",
    )


def _show_keys(keys: list[Any]) -> None:
    rows = (
        (
            *(k["id"], k["tenant"] or f"({k['role']})", k["name"], k["state"].replace("_", " "), k["created_by"]),
            *(k[event] and local_time(k[event]) for event in ("created_at", "revoked_at", "expires_at")),
            *(", ".join(k["models"] or ()), *_amounts(k, "own_month", "month", "monthly_budget")),
            ", ".join(f"{k[name]} {unit}" for name, unit in _RATES.items() if k[name]),
        )
        for k in keys
    )
    headings = (
        *("key", "tenant", "name", "state", "made by", "created", "revoked", "expires"),
        *("models", "this month", "with its keys", "budget", "rates"),
    )
    show_table(headings, rows, empty="No keys yet.")
