"""slotbook tenant, slotbook key"""

from typing import Annotated, Any

import typer

from cluster.cli.client import Client
from cluster.cli.output import AsJson, local_time, note, say, show_json, show_table
from cluster.units import format_nanos

tenant = typer.Typer(help="Teams that book devices and use models.", no_args_is_help=True)
key = typer.Typer(help="Tenants' API keys.", no_args_is_help=True)


@tenant.command("create")
def create_tenant(
    name: str,
    credit: Annotated[str | None, typer.Option(help="Make it prepaid, with this much to spend.")] = None,
    as_json: AsJson = False,
) -> None:
    """Create a tenant: slotbook tenant create acme --credit 100"""
    created = Client().post("tenants", name=name, credit=credit)
    show_json(created) if as_json else _show_tenants([created])


@tenant.command("credit")
def add_credit(name: str, amount: str, as_json: AsJson = False) -> None:
    """Add to a prepaid tenant's balance: slotbook tenant credit acme 25.50"""
    credited = Client().post("tenants", name, "credits", amount=amount)
    show_json(credited) if as_json else _show_tenants([credited])


@tenant.command("list")
def list_tenants(as_json: AsJson = False) -> None:
    """List the tenants."""
    tenants = Client().get_all("tenants")
    show_json({"data": tenants}) if as_json else _show_tenants(tenants)


@key.command("create")
def create_key(
    tenant: str,
    name: Annotated[str | None, typer.Option(help="A label, to tell keys apart.")] = None,
    as_json: AsJson = False,
) -> None:
    """Create a key and print it, once: export OPENAI_API_KEY=$(slotbook key create acme)"""
    created = Client().post("tenants", tenant, "keys", name=name)
    if as_json:
        show_json(created)
    else:
        note(f"Made key {created['id']} for {tenant}. Keep it now: it cannot be shown again.")
        say(created["key"])


@key.command("list")
def list_keys(tenant: Annotated[str | None, typer.Argument()] = None, as_json: AsJson = False) -> None:
    """List keys, without their secrets."""
    keys = Client().get_all("keys", tenant=tenant)
    show_json({"data": keys}) if as_json else _show_keys(keys)


@key.command("revoke")
def revoke_key(key_id: str, as_json: AsJson = False) -> None:
    """Revoke a key by its id: slotbook key revoke key_0123456789abcdef"""
    revoked = Client().delete("keys", key_id)
    show_json(revoked) if as_json else _show_keys([revoked])


def _show_tenants(tenants: list[Any]) -> None:
    rows = (
        (t["name"], *(("prepaid", format_nanos(t["balance_nanos"])) if t["prepaid"] else ("metered", None)))
        for t in tenants
    )
    show_table(("tenant", "billing", "balance"), rows, empty="No tenants yet.")


def _show_keys(keys: list[Any]) -> None:
    rows = (
        (k["id"], k["tenant"], k["name"], local_time(k["created_at"]), k["revoked_at"] and local_time(k["revoked_at"]))
        for k in keys
    )
    show_table(("key", "tenant", "name", "created", "revoked"), rows, empty="No keys yet.")
