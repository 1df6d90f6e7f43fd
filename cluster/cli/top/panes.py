"""A sight as rows of text. In each pane what matters most comes first, among rows and among columns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from cluster.cli.top.sight import Entry, Sight, booking_state, device_state, is_trouble
from cluster.cli.top.traffic import Flow
from cluster.common.units import GIB, format_duration

BLANK = ""
"""A column of nothing else is left out, such as simulated devices' temperatures. None is shown as a dash."""


class Row(NamedTuple):
    cells: Sequence[object]
    is_trouble: bool = False


@dataclass(frozen=True)
class Pane:
    name: str
    headings: Sequence[str]
    """Of every column but the first, which is under its name. One that begins with `>` is set to the right."""
    rows: Sequence[Row]
    empty: str


def summary(sight: Sight) -> list[str]:
    today, active = sight.today, sum(booking["state"] == "active" for booking in sight.bookings)
    bookings = f"{active}{'+' * sight.has_more_bookings} booked now"
    if sight.is_tenant:
        balance = [] if today["balance_nanos"] is None else [f"balance {_money(today['balance_nanos'])}"]
        return [bookings, f"spent {_money(today['charged_nanos'])} today", *balance]
    ready, flows = sum(device_state(device) == "ready" for device in sight.devices), sight.flows.values()
    return [
        f"{ready}/{len(sight.devices)} devices ready",
        bookings,
        f"earned {_money(today['earned_nanos'])} today",
        f"{sum(flow.waiting for flow in flows)} waiting",
        f"{sum(flow.tokens_per_s or 0 for flow in flows):,.0f} tokens/s",
    ]


def panes(sight: Sight, log: Sequence[Entry], now: datetime) -> list[Pane]:
    entries = [Row((f"{entry.at.astimezone():%b %d %H:%M:%S}", entry.text), entry.is_trouble) for entry in log[::-1]]
    logged = Pane("log", ("",), entries, "Nothing has changed yet.")
    if sight.is_tenant:
        return [_bookings(sight, now), _usage(sight), logged]
    return [_models(sight), _devices(sight), _bookings(sight, now), logged]


def _models(sight: Sight) -> Pane:
    def row(model: Any) -> Row:
        flow = sight.flows.get(model["name"], Flow())
        ready = [engine for engine in model["engines"] if engine["state"] == "ready"]
        ready += [provider for provider in model["providers"] if not provider["fault"]]
        cells = (
            *(model["name"], model["state"]),
            f"{sum(replica['slots_in_use'] for replica in ready)}/{sum(replica['slots'] for replica in ready)}",
            f"{flow.waiting} ({flow.longest_wait_s:.0f}s)" if flow.waiting else 0,
            *(_number(flow.tokens_per_s, ",.0f"), _number(flow.each_tokens_per_s, ".1f")),
            _number(flow.first_token_s, ".2f", "s"),
            f"{len(ready)}/{len(model['engines']) + len(model['providers'])}",
            model["problem"] or model["waiting_for"] or BLANK,
        )
        return Row(cells, is_trouble(model["state"]))

    models = sorted(sight.models, key=lambda model: (not is_trouble(model["state"]), model["state"] == "unloaded"))
    headings = ("state", ">slots", ">queue", ">tokens/s", ">each", ">first token", ">replicas", "")
    return Pane("models", headings, list(map(row, models)), "No models.")


def _devices(sight: Sight) -> Pane:
    earned = {group["group"]["device"]: group["earned_nanos"] for group in sight.today["groups"]}
    tenants = {booking["id"]: booking["tenant"] for booking in sight.bookings}

    def is_troubled(device: Any) -> bool:
        return any(is_trouble(thing["state"]) for thing in (device, *device["engines"]))

    def rows(device: Any) -> Iterator[Row]:
        used = f"{device['memory_used_bytes'] / GIB:.1f}" if "memory_used_bytes" in device else "?"
        own = (
            f"{used}/{device['memory_bytes'] / GIB:.0f} GiB",
            _money(earned.get(device["id"], 0)),
            ", ".join(dict.fromkeys(tenants.get(booking, booking) for booking in device["bookings"])) or None,
            _number(device.get("utilization_percent"), "d", "%") or BLANK,
            _number(device.get("temperature_c"), "d", " C") or BLANK,
            _number(device.get("power_w"), ".0f", " W") or BLANK,
            device["node"],
            device["type"],
        )
        state = device_state(device)
        if not device["engines"]:
            yield Row((device["id"], state, None, None, *own), is_trouble(state))
        for number, engine in enumerate(device["engines"]):
            name = engine["model"] if engine["state"] == "ready" else f"({engine['state']}) {engine['model']}"
            its = (name, f"{engine['slots_in_use']}/{engine['slots']}")
            cells = (device["id"], BLANK, *its, *[BLANK] * len(own)) if number else (device["id"], state, *its, *own)
            yield Row(cells, is_trouble(state) or is_trouble(engine["state"]))

    devices = sorted(sight.devices, key=lambda d: (not is_troubled(d), not d["bookings"], not d["engines"]))
    headings = (
        "state",
        "engine",
        ">slots",
        ">memory",
        ">earned",
        "booked by",
        ">busy",
        ">heat",
        ">power",
        "node",
        "type",
    )
    return Pane("devices", headings, [row for device in devices for row in rows(device)], "No devices.")


def _bookings(sight: Sight, now: datetime) -> Pane:
    def row(booking: Any) -> Row:
        start, end = (datetime.fromisoformat(booking[edge]) for edge in ("start", "end"))
        left = _span(end - now) if booking["state"] == "active" else f"in {_span(start - now)}" if start > now else None
        kind = f"seat {booking['streams']} x {booking['tokens_per_s']:g}/s" if booking["kind"] == "seat" else "gpu"
        cells = (
            *(booking["id"], left, state := booking_state(booking), booking["tenant"], booking["model"]),
            *(_money(booking["charged_nanos"]), _money(booking["price_nanos"]), kind, ", ".join(booking["devices"])),
            booking["waiting_for"] or booking["at_risk"] or BLANK,
        )
        return Row(cells, is_trouble(state) or bool(booking["at_risk"]))

    def urgency(booking: Any) -> tuple[bool, bool, datetime]:
        is_later = booking["state"] == "scheduled"
        return (
            is_later,
            booking_state(booking) == "active",
            datetime.fromisoformat(booking["start" if is_later else "end"]),
        )

    headings = (">left", "state", "tenant", "model", ">charged", ">price", "kind", "devices", "")
    return Pane("bookings", headings, list(map(row, sorted(sight.bookings, key=urgency))), "None in the next 24 hours.")


def _usage(sight: Sight) -> Pane:
    counts = ("requests", "input_tokens", "output_tokens")
    rows = [
        Row((g["group"]["model"], g["group"]["tier"], _money(g["charged_nanos"]), *(f"{g[n]:,}" for n in counts)))
        for g in sight.today["groups"]
    ]
    return Pane("used today", ("tier", ">charged", ">requests", ">input", ">output"), rows, "Nothing yet.")


def _number(value: float | None, form: str, unit: str = "") -> str | None:
    return None if value is None else f"{value:{form}}{unit}"


def _money(nanos: int) -> str:
    """Rounded, to be read at a glance, but never so that something looks like nothing."""
    return "<0.01" if 0 < nanos < 5_000_000 else f"{nanos / 1e9:,.2f}"


def _span(duration: timedelta) -> str:
    seconds = max(int(duration.total_seconds()), 0)
    return format_duration(timedelta(seconds=seconds if seconds < 3600 else seconds - seconds % 60))
