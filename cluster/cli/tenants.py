"""The commands `tenant` and `key`, which manage tenants, their money and API keys."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Annotated, Any

import typer
from pydantic import TypeAdapter, ValidationError

from cluster.cli import completion, times
from cluster.cli.client import Client
from cluster.cli.confirm import Confirm, DryRun, preview_and_apply
from cluster.cli.options import NONE, TimeZone, assigned, listed, unless_none
from cluster.cli.output import AsJson, local_time, note, say, show_json, show_table
from cluster.common.clock import utc_now
from cluster.common.errors import SlotbookError
from cluster.common.text import one_line
from cluster.common.units import format_duration, format_nanos, parse_duration

tenant = typer.Typer(help="Teams that book devices and use models.", no_args_is_help=True)
key = typer.Typer(help="API keys.", no_args_is_help=True)

_RATE_UNITS = {"requests_per_minute": "requests/min", "tokens_per_minute": "tokens/min", "concurrency": "at once"}
"""The API's fields for a key's rate limits, each with the unit that the table of keys shows."""

TenantName = Annotated[str, typer.Argument(autocompletion=completion.tenants)]
OwnOrNamedTenant = Annotated[
    str | None, typer.Argument(help="With a tenant's key, its own by default.", autocompletion=completion.tenants)
]
KeyId = Annotated[str, typer.Argument(autocompletion=completion.keys)]
Budget = Annotated[str | None, typer.Option(help="The most to spend in each calendar month.")]
Expires = Annotated[str | None, typer.Option(help="Such as 30d or 2030-01-31T18:00.")]
Models = Annotated[
    list[str] | None,
    typer.Option("--model", help="A model that it may use.", show_default="all", autocompletion=completion.models),
]
Rpm = Annotated[str | None, typer.Option("--requests-per-minute", "--rpm", metavar="N", help="Limit its requests.")]
Tpm = Annotated[str | None, typer.Option("--tokens-per-minute", "--tpm", metavar="N", help="Counts input and output.")]
Concurrency = Annotated[str | None, typer.Option(metavar="N", help="The most requests running or waiting at once.")]
Tags = Annotated[list[str] | None, typer.Option("--tag", help="A tag for its requests, to group usage by.")]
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
    _show_tenant(Client().post("tenants", name=name, credit=credit, monthly_budget=budget), as_json)


@tenant.command("credit")
def add_credit(name: TenantName, amount: str, as_json: AsJson = False) -> None:
    """Add to a prepaid tenant's balance.

    $ slotbook tenant credit search 25.50
    """
    _show_tenant(Client().post("tenants", name, "credits", amount=amount), as_json)


@tenant.command("set")
def set_tenant(
    name: TenantName, settings: Annotated[list[str], typer.Argument(metavar="KEY=VALUE...")], as_json: AsJson = False
) -> None:
    """Change some of its settings; `none` lifts one.

    The keys are monthly_budget, weight, models, keep_in_cluster, untrusted_hosts, cost_centre, and the limits on its
    bookings: furthest_start, longest_booking, gpus_at_once and gpu_hours_per_week. A tenant's admin may set
    untrusted_hosts, which lets hosts that are not trusted read its prompts.

    $ slotbook tenant set search models=smol keep_in_cluster=true cost_centre=4711
    """
    changes: dict[str, Any] = assigned(settings, "cost_centre=4711")
    if models := changes.get("models"):
        changes["models"] = listed([models])
    for setting, kind in (("weight", float), ("keep_in_cluster", bool), ("untrusted_hosts", bool)):
        with suppress(KeyError, ValidationError):  # The server says what is wrong with any other text.
            changes[setting] = TypeAdapter(kind).validate_python(changes[setting])
    _show_tenant(Client().patch("tenants", name, **changes), as_json)


@tenant.command("budget")
def set_budget(name: TenantName, amount: str, as_json: AsJson = False) -> None:
    """Set a monthly budget, or `none`.

    $ slotbook tenant budget search 500
    """
    _show_tenant(Client().patch("tenants", name, monthly_budget=unless_none(amount)), as_json)


@tenant.command("weight")
def set_weight(name: TenantName, weight: float, as_json: AsJson = False) -> None:
    """Give it a larger or smaller share when spot requests queue.

    The default is 1.

    $ slotbook tenant weight search 2
    """
    _show_tenant(Client().patch("tenants", name, weight=weight), as_json)


@tenant.command("show")
def show_tenant(name: TenantName, as_json: AsJson = False) -> None:
    """Show one tenant's balance and budget.

    A tenant may see its own.

    $ slotbook tenant show search
    """
    _show_tenant(Client().get("tenants", name), as_json)


@tenant.command("list")
def list_tenants(as_json: AsJson = False) -> None:
    """List the tenants.

    $ slotbook tenant list
    """
    tenants = Client().get_all("tenants")
    show_json({"data": tenants}) if as_json else _show_tenants(tenants)


@tenant.command()
def archive(name: TenantName, dry_run: DryRun = False, confirm: Confirm = None, as_json: AsJson = False) -> None:
    """End all its keys, sign-ins, feeds and bookings. Its history stays.

    $ slotbook tenant archive search --dry-run
    """
    post = partial(Client().post, "tenants", name, "archive")
    _show_tenant(preview_and_apply(partial(post, "preview"), describe_ending, post, dry_run, confirm, as_json), as_json)


@tenant.command()
def restore(name: TenantName, as_json: AsJson = False) -> None:
    """Let an archived tenant have new keys and bookings.

    $ slotbook tenant restore search
    """
    _show_tenant(Client().delete("tenants", name, "archive"), as_json)


@tenant.command()
def feed(
    name: OwnOrNamedTenant = None,
    revoke: Annotated[bool, typer.Option("--revoke", help="End its address, and make no other.")] = False,
    as_json: AsJson = False,
) -> None:
    """Print an address at which calendar apps can read its bookings.

    It is shown once, needs no key, and ends the earlier one.

    $ slotbook tenant feed search
    $ slotbook tenant feed search --revoke
    """
    client = Client()
    name = tenant_or_own(client, name)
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
    tenant: OwnOrNamedTenant = None,
    name: Annotated[str | None, typer.Option(help="A label, to tell keys apart.")] = None,
    member: Annotated[str | None, typer.Option(help="Make it for this member of the tenant.")] = None,
    role: Role = "tenant",
    expires: Expires = None,
    models: Models = None,
    budget: Budget = None,
    rpm: Rpm = None,
    tpm: Tpm = None,
    concurrency: Concurrency = None,
    tags: Tags = None,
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
    limits = read_limits(expires, models, budget, (rpm, tpm, concurrency), timezone, tags)
    if tenant is None:
        created = client.post("keys", role=role, name=name, member=member, **limits)
    else:
        created = client.post("tenants", tenant, "keys", name=name, member=member, **limits)
    if as_json:
        show_json(created)
        return
    until = f", until {local_time(created['expires_at'])}" if created["expires_at"] else ""
    holder = created["member"] or tenant or f"the {role}"
    note(f"Made key {created['id']} for {holder}{until}. Keep it now: it cannot be shown again.")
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
    tags: Tags = None,
    timezone: TimeZone = None,
    as_json: AsJson = False,
) -> None:
    """Change a key's limits; `none` lifts one.

    $ slotbook key limit key_0123456789abcdef --budget 20 --rpm none
    """
    limits = read_limits(expires, models, budget, (rpm, tpm, concurrency), timezone, tags)
    changed = Client().patch("keys", key_id, **limits)
    show_json(changed) if as_json else _show_keys([changed])


@key.command("list")
def list_keys(tenant: OwnOrNamedTenant = None, role: Role = "tenant", as_json: AsJson = False) -> None:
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
    revoke = partial(client.delete, "keys", key_id, keep_made=keep_made)
    revoked = preview_and_apply(preview, _describe_revocation, revoke, dry_run, confirm, as_json)
    show_json(revoked) if as_json else _show_keys([revoked])


def tenant_or_own(client: Client, name: str | None) -> str:
    if not (name := name or client.own_tenant()):
        raise typer.BadParameter("Name the tenant.")
    return name


def describe_ending(preview: Any) -> str:
    """Says what ends when members are removed or a tenant is archived."""
    counts = {name: preview[name] for name in ("members", "keys", "sign_ins", "feeds") if name in preview}
    counts["bookings"] = len(preview["bookings"])
    ended = ", ".join(f"{name.replace('_', '-')} {count}" for name, count in counts.items())
    fees = f" The cancellation fees are {format_nanos(preview['fee_nanos'])}." if preview["fee_nanos"] else ""
    left = f" Its balance of {format_nanos(preview['balance_nanos'])} stays." if preview.get("balance_nanos") else ""
    return f"These end: {ended}.{fees}{left}"


def describe_rates(owner: Any) -> str:
    return ", ".join(f"{owner[name]} {unit}" for name, unit in _RATE_UNITS.items() if owner[name])


def _describe_revocation(preview: Any) -> str:
    def describe(k: Any) -> str:
        return one_line(
            f"{k['id']} ({k['member'] or k['tenant'] or k['role']}: {k['name'] or 'unnamed'}) by {k['created_by_name']}"
        )

    lines = [f"Ends with it: {describe(k)}" for k in preview["ended"]]
    lines += [f"Goes on working: {describe(k)}" for k in preview["kept"]]
    return "\n".join(lines) or "No key that it made is still in use."


def read_limits(
    expires: str | None,
    models: list[str] | None,
    budget: str | None,
    rates: Sequence[str | None],
    timezone: str | None,
    tags: list[str] | None = None,
) -> dict[str, Any]:
    """Turns a key's options into the API's fields. An option that was not given is left out, and `none` is null."""
    typed = zip(("monthly_budget", *_RATE_UNITS), (budget, *rates), strict=True)
    limits: dict[str, Any] = {name: unless_none(text) for name, text in typed if text is not None}
    if expires is not None:
        # A bare duration, such as 30d, counts from now.
        with suppress(ValueError):
            expires = f"in {format_duration(parse_duration(expires))}"
        at = unless_none(expires) and times.read_time(expires, times.zone_named(timezone), utc_now())
        if not at and unless_none(expires) is not None:
            raise SlotbookError("The key would have expired already. Give a later time, or revoke it.")
        limits["expires_at"] = at and at.isoformat()
    for name, values in (("models", models), ("tags", tags)):
        if values:
            limits[name] = None if values == [NONE] else listed(values)
    return limits


def format_amounts(owner: Any, *names: str) -> list[str | None]:
    """Formats the field `NAME_nanos` of a tenant or a key for each of the names."""
    return [None if owner[f"{name}_nanos"] is None else format_nanos(owner[f"{name}_nanos"]) for name in names]


def _show_tenant(found: Any, as_json: bool) -> None:
    if as_json:
        show_json(found)
        return
    _show_tenants([found])
    settings = {
        "models": found["models"] and ", ".join(found["models"]),
        **{name: "true" if found.get(name) else None for name in ("keep_in_cluster", "untrusted_hosts")},
        **{name: found[name] for name in ("cost_centre", "gpus_at_once", "gpu_hours_per_week")},
        **{
            name: found[name] and format_duration(timedelta(seconds=found[name]))
            for name in ("furthest_start", "longest_booking")
        },
    }
    for setting, value in settings.items():
        if value is not None:
            say(one_line(f"{setting}: {value}"))


def _show_tenants(tenants: list[Any]) -> None:
    rows = (
        (
            t["name"],
            "archived" if t["archived_at"] else "prepaid" if t["prepaid"] else "metered",
            *format_amounts(t, "balance", "available", "month", "monthly_budget"),
            f"{t['weight']:g}",
        )
        for t in tenants
    )
    headings = ("tenant", "billing", "balance", "after bookings", "this month", "budget", "weight")
    show_table(headings, rows, empty="No tenants yet.")


def _holder(key: Any) -> str:
    return str(key["maker"] if key["member"] else key["tenant"] or f"({key['role']})")


def _show_keys(keys: list[Any]) -> None:
    rows = (
        (
            *(k["id"], _holder(k), k["name"], k["state"].replace("_", " "), k["created_by"]),
            *(k[event] and local_time(k[event]) for event in ("created_at", "revoked_at", "expires_at")),
            *(", ".join(k["models"] or ()), *format_amounts(k, "own_month", "month", "monthly_budget")),
            describe_rates(k),
            ", ".join(k["tags"] or ()),
        )
        for k in keys
    )
    headings = (
        *("key", "tenant", "name", "state", "made by", "created", "revoked", "expires"),
        *("models", "this month", "with its keys", "budget", "rates", "tags"),
    )
    show_table(headings, rows, empty="No keys yet.")
