"""slotbook status"""

from typing import Any

from cluster.cli.client import Client
from cluster.cli.drain import describe_node
from cluster.cli.output import AsJson, say, show_json, show_table
from cluster.cli.top.sight import device_state
from cluster.common.units import format_size


def status(as_json: AsJson = False) -> None:
    """Show devices, engines and models.

    It says why any of them, a node or a booking is not serving.

    $ slotbook status
    $ slotbook status --json
    """
    client = Client()
    devices, models, faults, nodes, bookings = map(client.get_all, ("devices", "models", "faults", "nodes", "delays"))
    if as_json:
        found = {"devices": devices, "models": models, "faults": faults, "nodes": nodes, "delays": bookings}
        show_json({"url": client.url} | found)
        return
    say(f"Slotbook at {client.url}\n")
    show_table(("device", "type", "state", "memory", "booking", "node"), map(_device_row, devices), empty="No devices.")
    say("")
    show_models(models)
    for node in (node for node in nodes if node["state"] != "ready"):
        say(f"\n{describe_node(node)}")
    for booking in bookings:
        state = "down" if booking["state"] == "active" else booking["state"]
        say(f"\nBooking {booking['id']} of {booking['tenant']} is {state}. {booking['waiting_for']}")
    for device in devices:
        for trouble in filter(None, (device["cause"], *device["warnings"])):
            say(f"\n{device['id']}: {trouble}")
    shown = {trouble for model in models for trouble in _troubles(model)}
    for fault in (fault for fault in faults if fault not in shown):
        say(f"\n{fault}")


def show_models(models: list[Any]) -> None:
    rows = (row for model in models for row in _model_rows(model))
    show_table(
        ("model", "state", "replica", "engine", "slots", "self-check", "model check", "memory", "pid"),
        rows,
        empty="No models.",
    )
    for model in models:
        for trouble in _troubles(model):
            say(f"\n{model['name']}: {trouble}")


def describe_progress(progress: Any) -> str:
    return f"{progress['step']} {progress['file']}: {100 * progress['done_bytes'] // max(progress['total_bytes'], 1)}%"


def _device_row(device: Any) -> tuple[object, ...]:
    memory = format_size(device["memory_bytes"])
    if "memory_used_bytes" in device:
        memory = f"{format_size(device['memory_used_bytes'])} of {memory}"
    is_free = device["bookable"] and device_state(device) == "ready"
    booking = ", ".join(device["bookings"]) or ("free" if is_free else "not bookable")
    booking = f"changeover for {booking}" if device["changeover"] else booking
    return device["id"], device["type"], device_state(device), memory, booking, device["node"]


def _model_rows(model: Any) -> list[tuple[object, ...]]:
    def row(state: str, replica: Any, runs_on: str, *more: object) -> tuple[object, ...]:
        slots, checks = f"{replica['slots_in_use']}/{replica['slots']}", replica["checks"]
        return model["name"], state, replica["id"], runs_on, slots, checks["self_check"], checks["model_check"], *more

    engines = [row(e["state"], e, e["engine"], format_size(e["memory_bytes"]), e["pid"]) for e in model["engines"]]
    providers = [row("down" if p["fault"] else "ready", p, p["url"]) for p in model["providers"]]
    unfetched = model["state"] == "unloaded" and not model["fetched"]
    return [*engines, *providers] or [(model["name"], "not fetched" if unfetched else model["state"])]


def _troubles(model: Any) -> list[str]:
    troubles = [model["waiting_for"], model["problem"], *(provider["fault"] for provider in model["providers"])]
    for engine in model["engines"]:
        if engine["error"] and engine["error"] not in (model["problem"] or ""):
            troubles.append("\n    ".join([engine["error"], *engine["last_lines"]]))
    return list(filter(None, [*troubles, model["progress"] and describe_progress(model["progress"])]))
