"""Shell completion for arguments. Names come from the server, and none are offered if it does not answer quickly."""

import re
from collections.abc import Callable, Iterable
from typing import get_args
from zoneinfo import available_timezones

from cluster.cli.client import ApiError, Client
from cluster.common.errors import SlotbookError
from cluster.protocol.booking import Overflow

_TIMEOUT_S = 2
_SAFE_WORD = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:/@+-]*")
"""Only names of this form are offered, since a shell puts them on the command line without quoting them."""


def _completer(find: Callable[[Client], Iterable[str]]) -> Callable[[], list[str]]:
    """Turns a function that asks the server for names into a completion callback for Typer."""

    def complete() -> list[str]:
        try:
            return [name for name in find(Client(timeout_s=_TIMEOUT_S)) if _SAFE_WORD.fullmatch(name)]
        except SlotbookError:
            return []

    return complete


def _field_completer(route: str, field: str, **query: object) -> Callable[[], list[str]]:
    """Makes a callback that offers one field of each item on the first page of a list."""
    return _completer(lambda client: (item[field] for item in client.get(route, **query)["data"]))


@_completer
def models(client: Client) -> list[str]:
    try:
        return [model["name"] for model in client.get_all("models")]
    except ApiError:
        return client.own_models()


@_completer
def tenants(client: Client) -> list[str]:
    return [own] if (own := client.own_tenant()) else [tenant["name"] for tenant in client.get_all("tenants")]


@_completer
def devices_and_nodes(client: Client) -> list[str]:
    return list(dict.fromkeys(device[field] for device in client.get_all("devices") for field in ("node", "id")))


live_bookings = _field_completer("bookings", "id", live=True, limit=1000)
recent_bookings = _field_completer("bookings", "id", newest_first=True)
waiting_entries = _field_completer("waitlist", "id", waiting=True)
keys = _field_completer("keys", "id")
nodes = _field_completer("nodes", "name")
hosts = _field_completer("hosts", "name")
devices = _field_completer("devices", "id")
maintenance = _field_completer("maintenance", "id")


def overflows() -> list[str]:
    return list(get_args(Overflow))


def repeats() -> list[str]:
    return ["daily", "weekdays", "weekends", "weekly"]


def zones() -> list[str]:
    return sorted(available_timezones() - {"localtime"})
