"""Turns a snapshot into panes of rows.

A small terminal shows only the first rows and columns of a pane, so what matters most comes first in both.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from cluster.cli.bookings import describe_kind
from cluster.cli.status import device_state
from cluster.cli.top.snapshot import LogLine, TopSnapshot, booking_state, is_problem
from cluster.cli.top.traffic import ModelTraffic
from cluster.common.units import GIB, format_duration

BLANK = ""
"""A column in which every cell is BLANK is left out, such as simulated devices' temperatures. None shows as a dash."""


class PaneRow(NamedTuple):
    cells: Sequence[object]
    is_problem: bool = False


@dataclass(frozen=True)
class Pane:
    """One table on the screen."""

    name: str
    headings: Sequence[str]
    """The headings after the first column, whose heading is `name`. One that begins with `>` is right-aligned."""
    rows: Sequence[PaneRow]
    empty: str
    """The text that is shown when there are no rows."""


def summary(snapshot: TopSnapshot) -> list[str]:
    """Returns the totals that are shown above the panes."""
    today, active = snapshot.today, sum(booking["state"] == "active" for booking in snapshot.bookings)
    bookings = f"{active}{'+' * snapshot.has_more_bookings} booked now"
    if snapshot.is_tenant:
        balance = [] if today["balance_nanos"] is None else [f"balance {_money(today['balance_nanos'])}"]
        return [bookings, f"spent {_money(today['charged_nanos'])} today", *balance]
    ready = sum(device_state(device) == "ready" for device in snapshot.devices)
    return [
        f"{ready}/{len(snapshot.devices)} devices ready",
        bookings,
        f"earned {_money(today['earned_nanos'])} today",
        f"{sum(model.waiting for model in snapshot.traffic.values())} waiting",
        f"{sum(model.tokens_per_s or 0 for model in snapshot.traffic.values()):,.0f} tokens/s",
    ]


def panes(snapshot: TopSnapshot, log: Sequence[LogLine], now: datetime) -> list[Pane]:
    rows = [PaneRow((f"{line.at.astimezone():%b %d %H:%M:%S}", line.text), line.is_problem) for line in log[::-1]]
    logged = Pane("log", ("",), rows, "Nothing has changed yet.")
    if snapshot.is_tenant:
        return [_bookings_pane(snapshot, now), _usage_pane(snapshot), logged]
    return [_models_pane(snapshot), _devices_pane(snapshot), _bookings_pane(snapshot, now), logged]


def _models_pane(snapshot: TopSnapshot) -> Pane:
    def row(model: Any) -> PaneRow:
        traffic = snapshot.traffic.get(model["name"], ModelTraffic())
        ready = [engine for engine in model["engines"] if engine["state"] == "ready"]
        ready += [provider for provider in model["providers"] if not provider["fault"]]
        cells = (
            *(model["name"], model["state"]),
            f"{sum(replica['slots_in_use'] for replica in ready)}/{sum(replica['slots'] for replica in ready)}",
            f"{traffic.waiting} ({traffic.longest_wait_s:.0f}s)" if traffic.waiting else 0,
            *(_number(traffic.tokens_per_s, ",.0f"), _number(traffic.stream_tokens_per_s, ".1f")),
            _number(traffic.first_token_s, ".2f", "s"),
            f"{len(ready)}/{len(model['engines']) + len(model['providers'])}",
            model["problem"] or model["waiting_for"] or BLANK,
        )
        return PaneRow(cells, is_problem(model["state"]))

    models = sorted(snapshot.models, key=lambda model: (not is_problem(model["state"]), model["state"] == "unloaded"))
    headings = ("state", ">slots", ">queue", ">tokens/s", ">each", ">first token", ">replicas", "")
    return Pane("models", headings, list(map(row, models)), "No models.")


def _devices_pane(snapshot: TopSnapshot) -> Pane:
    """Lists a row for each engine of each device. Devices with problems come first, and then booked ones."""
    earned = {group["group"]["device"]: group["earned_nanos"] for group in snapshot.today["groups"]}
    tenants = {booking["id"]: booking["tenant"] for booking in snapshot.bookings}

    def has_problem(device: Any) -> bool:
        return any(is_problem(part["state"]) for part in (device, *device["engines"]))

    def rows(device: Any) -> Iterator[PaneRow]:
        used = f"{device['memory_used_bytes'] / GIB:.1f}" if "memory_used_bytes" in device else "?"
        device_cells = (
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
            yield PaneRow((device["id"], state, None, None, *device_cells), is_problem(state))
        for number, engine in enumerate(device["engines"]):
            name = engine["model"] if engine["state"] == "ready" else f"({engine['state']}) {engine['model']}"
            engine_cells = (name, f"{engine['slots_in_use']}/{engine['slots']}")
            # What belongs to the device is shown only in the row of its first engine.
            shown_state, *rest = [BLANK if number else cell for cell in (state, *device_cells)]
            cells = (device["id"], shown_state, *engine_cells, *rest)
            yield PaneRow(cells, is_problem(state) or is_problem(engine["state"]))

    devices = sorted(snapshot.devices, key=lambda d: (not has_problem(d), not d["bookings"], not d["engines"]))
    sensors = (">busy", ">heat", ">power")
    headings = ("state", "engine", ">slots", ">memory", ">earned", "booked by", *sensors, "node", "type")
    return Pane("devices", headings, [row for device in devices for row in rows(device)], "No devices.")


def _bookings_pane(snapshot: TopSnapshot, now: datetime) -> Pane:
    def row(booking: Any) -> PaneRow:
        start, end = (datetime.fromisoformat(booking[edge]) for edge in ("start", "end"))
        starts_in = f"in {_span(start - now)}" if start > now else None
        left = _span(end - now) if booking["state"] == "active" else starts_in
        cells = (
            *(booking["id"], left, state := booking_state(booking), booking["tenant"], booking["model"] or "-"),
            *(_money(booking["charged_nanos"]), _money(booking["price_nanos"])),
            *(describe_kind(booking), ", ".join(booking["devices"])),
            booking["waiting_for"] or booking["at_risk"] or BLANK,
        )
        return PaneRow(cells, is_problem(state) or bool(booking["at_risk"]))

    def urgency(booking: Any) -> tuple[bool, bool, datetime]:
        """Sorts bookings that are starting or down first, then active ones, then those that are scheduled."""
        is_later = booking["state"] == "scheduled"
        next_change = datetime.fromisoformat(booking["start" if is_later else "end"])
        return is_later, booking_state(booking) == "active", next_change

    headings = (">left", "state", "tenant", "model", ">charged", ">price", "kind", "devices", "")
    rows = list(map(row, sorted(snapshot.bookings, key=urgency)))
    return Pane("bookings", headings, rows, "None in the next 24 hours.")


def _usage_pane(snapshot: TopSnapshot) -> Pane:
    counts = ("requests", "input_tokens", "cached_input_tokens", "output_tokens")
    rows = [
        PaneRow((g["group"]["model"], g["group"]["tier"], _money(g["charged_nanos"]), *(f"{g[n]:,}" for n in counts)))
        for g in snapshot.today["groups"]
    ]
    return Pane("used today", ("tier", ">charged", ">requests", ">input", ">cached", ">output"), rows, "Nothing yet.")


def _number(value: float | None, form: str, unit: str = "") -> str | None:
    return None if value is None else f"{value:{form}}{unit}"


def _money(nanos: int) -> str:
    """Rounds an amount so that it can be read at a glance, but never so that something looks like nothing."""
    return "<0.01" if 0 < nanos < 5_000_000 else f"{nanos / 1e9:,.2f}"


def _span(duration: timedelta) -> str:
    """Formats a duration, and leaves out the seconds from an hour on."""
    seconds = max(int(duration.total_seconds()), 0)
    return format_duration(timedelta(seconds=seconds if seconds < 3600 else seconds - seconds % 60))
