"""slotbook status"""

from typing import Any

from cluster.cli.client import Client
from cluster.cli.output import AsJson, say, show_json, show_table
from cluster.units import format_size


def status(as_json: AsJson = False) -> None:
    """Show devices, engines and models, and why any of them is not serving."""
    client = Client()
    devices, models = client.get_all("devices"), client.get_all("models")
    if as_json:
        show_json({"url": client.url, "devices": devices, "models": models})
        return
    say(f"Slotbook at {client.url}\n")
    show_table(("device", "type", "state", "memory", "booking"), map(_device_row, devices), empty="No devices.")
    say("")
    show_models(models)
    for device in devices:
        for trouble in filter(None, (device["cause"], *device["warnings"])):
            say(f"\n{device['id']}: {trouble}")


def show_models(models: list[Any]) -> None:
    rows = (row for model in models for row in _model_rows(model))
    show_table(("model", "state", "replica", "engine", "slots", "memory", "pid"), rows, empty="No models.")
    for model in models:
        for trouble in _troubles(model):
            say(f"\n{model['name']}: {trouble}")


def describe_progress(progress: Any) -> str:
    return f"{progress['step']} {progress['file']}: {100 * progress['done_bytes'] // max(progress['total_bytes'], 1)}%"


def _device_row(device: Any) -> tuple[object, ...]:
    memory = format_size(device["memory_bytes"])
    if "memory_used_bytes" in device:
        memory = f"{format_size(device['memory_used_bytes'])} of {memory}"
    booking = device["booking"] or ("free" if device["bookable"] else "not bookable")
    return device["id"], device["type"], device["state"], memory, booking


def _model_rows(model: Any) -> list[tuple[object, ...]]:
    name = model["name"]
    engines = [
        (
            name,
            e["state"],
            e["id"],
            e["engine"],
            f"{e['slots_in_use']}/{e['slots']}",
            format_size(e["memory_bytes"]),
            e["pid"],
        )
        for e in model["engines"]
    ]
    providers = [
        (name, "down" if p["fault"] else "ready", p["id"], p["url"], p["slots"], None, None) for p in model["providers"]
    ]
    return [*engines, *providers] or [(name, model["state"], None, None, None, None, None)]


def _troubles(model: Any) -> list[str]:
    troubles = [model["problem"], *(provider["fault"] for provider in model["providers"])]
    for engine in model["engines"]:
        if engine["error"] and engine["error"] not in (model["problem"] or ""):
            troubles.append("\n    ".join([engine["error"], *engine["last_lines"]]))
    return list(filter(None, [*troubles, model["progress"] and describe_progress(model["progress"])]))
