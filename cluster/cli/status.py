"""The command `status`, which shows devices and models and says why anything is not serving."""

from typing import Any

from cluster.cli.client import Client
from cluster.cli.drain import describe_node
from cluster.cli.output import AsJson, say, show_json, show_table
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
        for problem in filter(None, (device["cause"], *device["warnings"])):
            say(f"\n{device['id']}: {problem}")
    shown = {problem for model in models for problem in _problems(model)}
    for fault in (fault for fault in faults if fault not in shown):
        say(f"\n{fault}")


def show_models(models: list[Any]) -> None:
    """Prints a table of the models' replicas, and below it each model's problems."""
    rows = (row for model in models for row in _model_rows(model))
    headings = ("model", "state", "replica", "engine", "slots", "self-check", "model check", "memory", "pid")
    show_table(headings, rows, empty="No models.")
    for model in models:
        for problem in _problems(model):
            say(f"\n{model['name']}: {problem}")


def describe_progress(progress: Any) -> str:
    return f"{progress['step']} {progress['file']}: {100 * progress['done_bytes'] // max(progress['total_bytes'], 1)}%"


def device_state(device: Any) -> str:
    """Returns the state to show for a device. A drain or maintenance takes the place of its own state."""
    if not device.get("offered", True):
        return "not offered"
    return "drained" if device["drained"] else "maintenance" if device["maintenance"] else str(device["state"])


def _device_row(device: Any) -> tuple[object, ...]:
    memory = format_size(device["memory_bytes"])
    if "memory_used_bytes" in device:
        memory = f"{format_size(device['memory_used_bytes'])} of {memory}"
    is_free = device["bookable"] and device_state(device) == "ready"
    booking = ", ".join(device["bookings"]) or ("free" if is_free else "not bookable")
    booking = f"changeover for {booking}" if device["changeover"] else booking
    return device["id"], device["type"], device_state(device), memory, booking, device["node"]


def _model_rows(model: Any) -> list[tuple[object, ...]]:
    """Returns a row for each of a model's engines and providers, or a single row if it has none."""

    def row(state: str, replica: Any, runs_on: str, *more: object) -> tuple[object, ...]:
        slots, checks = f"{replica['slots_in_use']}/{replica['slots']}", replica["checks"]
        return model["name"], state, replica["id"], runs_on, slots, checks["self_check"], checks["model_check"], *more

    engines = [row(e["state"], e, e["engine"], _memory(e), e["pid"]) for e in model["engines"]]
    providers = [row("down" if p["fault"] else "ready", p, p["url"]) for p in model["providers"]]
    unfetched = model["state"] == "unloaded" and not model["fetched"]
    own = [*engines, *providers] or [(model["name"], "not fetched" if unfetched else model["state"])]
    return [*own, *((one["name"], one["state"], f"adapter of {model['name']}") for one in model["adapters"])]


def _memory(engine: Any) -> str:
    on_host = f" + {format_size(engine['host_bytes'])} host" if engine["host_bytes"] else ""
    return format_size(engine["memory_bytes"]) + on_host


def _problems(model: Any) -> list[str]:
    """Returns what a model waits for, what is wrong with it or its replicas, and the progress of its fetch."""
    problems = [model["waiting_for"], model["problem"], *(provider["fault"] for provider in model["providers"])]
    problems += [adapter["problem"] for adapter in model["adapters"]]
    for engine in model["engines"]:
        if engine["error"] and engine["error"] not in (model["problem"] or ""):
            problems.append("\n    ".join([engine["error"], *engine["last_lines"]]))
    return list(filter(None, [*problems, model["progress"] and describe_progress(model["progress"])]))
