"""The commands `model`, which changes the models on offer, and `device`."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from cluster.cli import completion
from cluster.cli.client import Client
from cluster.cli.options import ModelName
from cluster.cli.output import AsJson, note, say, show_json, show_table
from cluster.cli.plan import plan
from cluster.cli.status import describe_progress, show_models
from cluster.common.errors import NotFound, SlotbookError
from cluster.common.text import printable

model = typer.Typer(help="The models on offer. Changes take effect at once, and outlive a restart.")
device = typer.Typer(help="GPUs and CPUs.", no_args_is_help=True)

Wait = Annotated[bool, typer.Option(help="Wait until it is done.")]


@model.callback(invoke_without_command=True)
def list_by_default(context: typer.Context, as_json: AsJson = False) -> None:
    if context.invoked_subcommand is None:
        list_models(as_json)


@model.command("list")
def list_models(as_json: AsJson = False) -> None:
    """List the models, with their context and prices. The operator also sees their replicas, checks and speed.

    $ slotbook model list
    """
    client = Client()
    is_tenant = client.own_tenant() is not None
    models = client.offered_models() if is_tenant else client.get_all("models")
    if as_json:
        show_json({"data": models})
        return
    if models and not is_tenant:
        _show_with_profiles(models)
        say("")
    _show_prices(models)


@model.command()
def show(name: ModelName, as_json: AsJson = False) -> None:
    """Show a model's context and prices. The operator also sees its replicas, and the keys that it was given.

    $ slotbook model show smol
    """
    client = Client()
    if client.own_tenant() is None:
        found = client.get("models", name)
        show_json(found) if as_json else _show_with_settings(found)
        return
    offered = {found["id"]: found for found in client.offered_models()}
    if name not in offered:
        raise NotFound.model(name, offered)
    show_json(offered[name]) if as_json else _show_prices([offered[name]])


@model.command("set")
def set_keys(
    name: ModelName,
    settings: Annotated[
        list[str], typer.Argument(metavar="KEY=VALUE...", help="As in the YAML file. An empty value unsets the key.")
    ],
    as_json: AsJson = False,
) -> None:
    """Change some keys of a model, and keep the rest.

    $ slotbook model set smol prices.output_mtok=0.30
    $ slotbook model set smol idle_timeout=10m long_slots=
    """
    from cluster.config.file import keys_from_settings
    from cluster.config.source import normalize_source

    changes = json.loads(json.dumps(keys_from_settings(settings), default=str))  # YAML has dates, and JSON none.
    adapters = changes["adapters"] if isinstance(changes.get("adapters"), dict) else {}
    adapters |= {key: {"source": source} for key, source in adapters.items() if isinstance(source, str)}
    for table in (changes, *adapters.values()):
        with suppress(LookupError, TypeError, ValueError):  # It has no source, or the server says what is wrong.
            table["source"] = normalize_source(table["source"], relative_to=Path.cwd())
    found = Client().patch("models", name, **changes)
    show_json(found) if as_json else _show_with_settings(found)


@model.command()
def add(
    name: str,
    source: Annotated[str | None, typer.Argument(help="A hub repository or file, or a path on the server.")] = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Any key of a model, as in the YAML file.")
    ] = None,
    replace: Annotated[bool, typer.Option("--replace", help="In place of a model of that name.")] = False,
    wait: Wait = True,
    as_json: AsJson = False,
) -> None:
    """Add a model.

    $ slotbook model add minilm Xenova/all-MiniLM-L6-v2 --set task=embed
    $ slotbook model add smol HuggingFaceTB/SmolLM2-135M-Instruct --set slots=8 --replace
    """
    from cluster.config.file import model_from_settings

    client = Client()
    config = model_from_settings(name, source, settings or [], Path.cwd())
    body = config.model_dump(mode="json", exclude_unset=True)
    client.post("models", query={"replace": replace}, **body)
    _wait_and_show(client, name, _is_loaded if wait and config.runs_engines and config.min_replicas else None, as_json)


model.command()(plan)


@model.command()
def pull(
    name: ModelName,
    cancel: Annotated[bool, typer.Option("--cancel", help="Stop a pull; a later one resumes it.")] = False,
    wait: Wait = True,
    as_json: AsJson = False,
) -> None:
    """Fetch a model's files without loading it.

    Ctrl+C cancels.

    $ slotbook model pull smol
    """
    client = Client()
    client.post("models", name, "cancel-pull" if cancel else "pull")
    try:
        _wait_and_show(client, name, _is_fetched if wait and not cancel else None, as_json)
    except KeyboardInterrupt:
        client.post("models", name, "cancel-pull")
        note("Cancelled. Another pull resumes where this one stopped.")
        raise


@model.command()
def load(name: ModelName, wait: Wait = True, as_json: AsJson = False) -> None:
    """Load a model, and keep it loaded.

    $ slotbook model load smol
    """
    client = Client()
    client.post("models", name, "load")
    _wait_and_show(client, name, _is_loaded if wait else None, as_json)


@model.command()
def unload(name: ModelName, wait: Wait = True, as_json: AsJson = False) -> None:
    """Drain and stop a model's engines.

    From then on it loads on demand.

    $ slotbook model unload smol
    """
    client = Client()
    pids = {engine["pid"] for engine in client.post("models", name, "unload")["engines"]}
    _wait_and_show(client, name, partial(_has_stopped, pids) if wait else None, as_json)


@model.command()
def remove(name: ModelName, as_json: AsJson = False) -> None:
    """Stop offering a model.

    Its files stay cached until their space is needed.

    $ slotbook model remove smol
    """
    Client().delete("models", name)
    show_json({"name": name, "removed": True}) if as_json else say(f"Removed {name}.")


@model.command()
def reset(name: ModelName, as_json: AsJson = False) -> None:
    """Forget a model's fingerprints and profiles, to take them again.

    $ slotbook model reset smol
    """
    found = Client().post("models", name, "reset")
    show_json(found) if as_json else _show_with_profiles([found])


@device.command()
def clear(
    device_id: Annotated[str, typer.Argument(autocompletion=completion.devices)], as_json: AsJson = False
) -> None:
    """End a device's quarantine, if its memory has come back.

    $ slotbook device clear GPU-1234
    """
    Client().delete("devices", device_id, "quarantine")
    show_json({"id": device_id, "quarantined": False}) if as_json else say(f"{device_id} is not in quarantine.")


def _is_loaded(found: Any) -> bool:
    """Tells whether a model has a ready engine, and raises if it has a problem and nothing is under way."""
    if any(engine["state"] == "ready" for engine in found["engines"]):
        return True
    if found["problem"] and not found["fetching"] and found["state"] != "loading":
        raise SlotbookError(found["problem"])
    return False


def _has_stopped(pids: set[int], found: Any) -> bool:
    """Tells whether the engines with these process ids are gone. New ones may have started on demand since."""
    return pids.isdisjoint(engine["pid"] for engine in found["engines"])


def _is_fetched(found: Any) -> bool:
    """Tells whether a model's files are there, and raises if the fetch has ended without them."""
    if not found["fetching"] and not found["fetched"]:
        raise SlotbookError(found["problem"] or f"The fetch of {found['name']} was cancelled.")
    return not found["fetching"]


def _wait_and_show(client: Client, name: str, is_done: Callable[[Any], bool] | None, as_json: bool) -> None:
    """Shows a model's progress until `is_done` holds, and then the model. Without `is_done` it does not wait."""

    def current() -> Any:
        models = {found["name"]: found for found in client.get_all("models")}
        if name not in models:
            raise NotFound.model(name, models)
        return models[name]

    console, step = Console(stderr=True), None
    with console.status("Waiting") as spinner:
        while is_done and not is_done(found := current()):
            progress = found["progress"]
            spinner.update(Text(printable(describe_progress(progress) if progress else found["state"])))
            # A spinner does not show in a log file, so each step gets a line there.
            if progress and not console.is_terminal and step != (step := (progress["step"], progress["file"])):
                note(describe_progress(progress))
            time.sleep(0.2)
    show_json(current()) if as_json else _show_with_profiles([current()])


def _show_prices(models: list[Any]) -> None:
    headings = ("model", "context", "input/Mtok", "cached/Mtok", "output/Mtok", "seat tok/s/hour", "batch factor")
    keys = ("input_mtok", "cached_input_mtok", "output_mtok", "seat_tok_s_hour", "batch_factor")
    rows = ((m.get("id") or m["name"], m["context"], *(m["prices"].get(key) for key in keys)) for m in models)
    show_table(headings, rows, empty="No models.")


def _show_with_settings(found: Any) -> None:
    show_models([found])
    say("")
    _show_prices([found])
    say("".join(f"\n{key}: {json.dumps(value)}" for key, value in found["settings"].items()))


def _show_with_profiles(models: list[Any]) -> None:
    """Prints the table of models, and then each replica's measured speed at each batch size."""
    show_models(models)
    replicas = (replica for found in models for replica in (*found["engines"], *found["providers"]))
    for replica in (replica for replica in replicas if replica["profile"]):
        speeds = replica["profile"]["decode_tokens_per_s"]
        say(f"\n{replica['id']} reads {replica['profile']['prefill_tokens_per_s']:.0f} prompt tokens/s, and generates:")
        rows = (
            (batch, f"{speed:.1f}", f"{speed * int(batch):.1f}", "█" * round(30 * speed / max(speeds.values())))
            for batch, speed in speeds.items()
        )
        show_table(("batch", "tokens/s each", "in all", ""), rows, empty="")
