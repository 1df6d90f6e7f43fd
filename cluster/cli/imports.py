"""The `import` commands. The first writes a configuration, and the second changes a Slotbook that runs with it."""

import json
import os
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cluster.cli.client import Client
from cluster.cli.output import AsJson, note, say, show_json
from cluster.common.errors import SlotbookError

if TYPE_CHECKING:
    from cluster.litellm.keys import KeyConverter

importing = typer.Typer(help="Move in from LiteLLM.", no_args_is_help=True)

_BATCH_ITEMS, _BATCH_BYTES = 50, 16_000
"""A batch of this size stays within the API's limits on a body."""


@importing.command("litellm")
def litellm(
    file: Annotated[Path, typer.Argument(help="LiteLLM's config.yaml, or the answer of its /model/info.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A new file.", show_default="print it")] = None,
    model: Annotated[list[str] | None, typer.Option(help="A name that clients send, and a wildcard matches.")] = None,
    prices: Annotated[Path | None, typer.Option(help="LiteLLM's price list, for the models that have none.")] = None,
    as_json: AsJson = False,
) -> None:
    """Turn LiteLLM's configuration into Slotbook's.

    It lists what it could not carry over, and copies no secret. It needs no server.

    $ slotbook import litellm config.yaml --output slotbook.yaml
    $ slotbook import litellm config.yaml --model openai/gpt-4o --prices prices.json
    """
    from cluster.litellm.config import convert_config
    from cluster.litellm.files import as_table, read_config, read_json

    price_list = as_table(prices and read_json(prices))
    converted = convert_config(str(file), read_config(file), price_list, model or (), os.environ)
    if output and not (output.exists() and output.read_bytes() == converted.text.encode()):
        if output.exists():
            raise SlotbookError(f"{output} exists, and was left as it is. Remove it, or name another file.")
        output.write_text(converted.text, encoding="utf-8")
    if as_json:
        return show_json(converted.model_dump(exclude={"text"}))
    names = ", ".join(one["name"] for one in converted.config["models"])
    say(f"Wrote {output}, with the models {names}." if output else converted.text.rstrip())
    if converted.variables:
        note(f"It takes its providers' keys from {', '.join(converted.variables)}.")
    return _show_notes(converted.notes)


@importing.command("litellm-keys")
def litellm_keys(
    files: Annotated[list[Path], typer.Argument(help="The answers of LiteLLM's /team/list and /key/list.")],
    config: Annotated[Path | None, typer.Option(help="LiteLLM's config.yaml, which defines its access groups.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what it would do, and stop.")] = False,
    as_json: AsJson = False,
) -> None:
    """Take over LiteLLM's teams, budgets and keys.

    The keys keep their secrets. What exists already is left as it is.

    $ slotbook import litellm-keys teams.json keys-1.json keys-2.json
    $ slotbook import litellm-keys teams.json keys.json --config config.yaml --dry-run
    """
    from cluster.litellm.config import access_groups
    from cluster.litellm.files import Notes, read_config, read_json
    from cluster.litellm.keys import KeyConverter

    converter = KeyConverter(access_groups(read_config(config) if config else {}), notes := Notes())
    for file in files:
        converter.read(str(file), read_json(file))
    converter.convert()
    client, batches = Client(), list(_batches(converter))
    # Every batch is tried first, so that a mistake in the last one changes nothing.
    answers = [client.post("imports", "preview", **batch) for batch in batches]
    answers = answers if dry_run else [client.post("imports", **batch) for batch in batches]

    counts = {
        kind: converter.count(*(chain(*(one[kind] for one in sent)) for sent in (batches, answers)))
        for kind in ("tenants", "keys")
    }
    if as_json:
        return show_json({**counts, "notes": list(notes)})
    for kind, count in counts.items():
        made = "would be created" if dry_run else "created"
        say(f"{kind.capitalize()}: {count['created']} {made}, {count['unchanged']} here already.")
    return _show_notes(notes)


def _show_notes(notes: Iterable[str]) -> None:
    remarks = "".join(f"\n- {remark}." for remark in notes)
    note(f"What was left out or changed:{remarks}" if remarks else "Everything was carried over.")


def _batches(converter: "KeyConverter") -> Iterator[dict[str, Any]]:
    """Each key goes with its tenant, so that a batch can be tried although the earlier ones have changed nothing."""
    tenants: dict[str, Any] = {}
    keys: list[Any] = []
    for name, key in (*((name, None) for name in converter.tenants), *((key["tenant"], key) for key in converter.keys)):
        if len(tenants) + len(keys) >= _BATCH_ITEMS or len(json.dumps([tenants, keys])) > _BATCH_BYTES:
            yield {"tenants": list(tenants.values()), "keys": keys}
            tenants, keys = {}, []
        tenants |= {name: converter.tenants[name]} if name in converter.tenants else {}
        keys += [key] if key else []
    yield {"tenants": list(tenants.values()), "keys": keys}
