"""What the shell offers for an argument: names from the server, or nothing if it cannot say at once."""

import re
from collections.abc import Callable, Iterable
from typing import get_args
from zoneinfo import available_timezones

from cluster.cli.client import Client, Refused
from cluster.common.errors import SlotbookError
from cluster.protocol.booking import Overflow

_ANSWER_WITHIN_S = 2
_WORD = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:/@+-]*")
"""A shell puts what is offered on the command line as it is, unquoted."""


def _offer(find: Callable[[Client], Iterable[str]]) -> Callable[[], list[str]]:
    def offered() -> list[str]:
        try:
            return [name for name in find(Client(timeout_s=_ANSWER_WITHIN_S)) if _WORD.fullmatch(name)]
        except SlotbookError:
            return []

    return offered


def _listed(route: str, field: str, **query: object) -> Callable[[], list[str]]:
    return _offer(lambda client: (item[field] for item in client.get(route, **query)["data"]))


@_offer
def models(client: Client) -> list[str]:
    try:
        return [model["name"] for model in client.get_all("models")]
    except Refused:
        return client.own_models()


@_offer
def tenants(client: Client) -> list[str]:
    return [own] if (own := client.own_tenant()) else [tenant["name"] for tenant in client.get_all("tenants")]


@_offer
def devices_and_nodes(client: Client) -> list[str]:
    return list(dict.fromkeys(device[field] for device in client.get_all("devices") for field in ("node", "id")))


live_bookings = _listed("bookings", "id", live=True, limit=1000)
recent_bookings = _listed("bookings", "id", newest_first=True)
keys = _listed("keys", "id")
nodes = _listed("nodes", "name")
devices = _listed("devices", "id")
maintenance = _listed("maintenance", "id")


def overflows() -> list[str]:
    return list(get_args(Overflow))


def repeats() -> list[str]:
    return ["daily", "weekdays", "weekends", "weekly"]


def zones() -> list[str]:
    return sorted(available_timezones() - {"localtime"})
