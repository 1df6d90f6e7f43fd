"""The `import` commands. The first writes a configuration, and the second changes a Slotbook that runs with it."""

import io
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cluster.cli.client import Client
from cluster.cli.output import AsJson, note, say, show_json
from cluster.common.errors import SlotbookError

if TYPE_CHECKING:
    from cluster.cli.litellm.keys import KeyConverter

importing = typer.Typer(help="Move in from LiteLLM.", no_args_is_help=True)

_BATCH_ITEMS, _BATCH_BYTES = 50, 16_000
"""A batch of this size stays within the API's limits on a body."""
_LEFT_OUT = {
    "blocked": "left out, since it is blocked",
    "expired": "left out, since it has expired",
    "no_models": "left out, since none of its models is served here. For an access group, give --config",
    "no_tenant": "left out with its team",
    "revoked": "revoked here, since it is now blocked",
}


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
    from cluster.cli.litellm.config import ConfigConverter, deployments_in
    from cluster.cli.litellm.files import Notes, as_table, read_config, read_json

    theirs, notes = read_config(file), Notes()
    if not deployments_in(theirs):
        raise SlotbookError(
            f"{file} has no model_list. If the models are in LiteLLM's database, import its /model/info."
        )
    config = ConfigConverter(theirs, as_table(prices and read_json(prices)), notes).convert(model or ())
    remarks = "".join(f"\n- {remark}." for remark in notes)
    if not config["models"]:
        raise SlotbookError(f"No model of {file} could be carried over, so nothing was written.{remarks}")
    text = _as_yaml(config)
    if output and not (output.exists() and output.read_bytes() == text.encode()):
        if output.exists():
            raise SlotbookError(f"{output} exists, and was left as it is. Remove it, or name another file.")
        output.write_text(text, encoding="utf-8")
    providers = (provider for one in config["models"] for provider in one["providers"])
    variables = sorted({provider["api_key_env"] for provider in providers if "api_key_env" in provider})
    if as_json:
        return show_json({"config": config, "variables": variables, "notes": list(notes)})
    say(
        f"Wrote {output}, with the models {', '.join(one['name'] for one in config['models'])}."
        if output
        else text.rstrip()
    )
    if variables:
        note(f"It takes its providers' keys from {', '.join(variables)}.")
    return note(f"What was left out or changed:{remarks}" if remarks else "Everything was carried over.")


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
    from cluster.cli.litellm.config import access_groups
    from cluster.cli.litellm.files import Notes, read_config
    from cluster.cli.litellm.keys import KeyConverter

    converter = KeyConverter(access_groups(read_config(config) if config else {}), notes := Notes())
    for file in files:
        converter.read(file)
    converter.convert()
    client, batches = Client(), list(_batches(converter))
    # Every batch is tried first, so that a mistake in the last one changes nothing.
    answers = [client.post("imports", "preview", **batch) for batch in batches]
    answers = answers if dry_run else [client.post("imports", **batch) for batch in batches]

    counts: dict[str, Counter[str]] = {"tenants": Counter(), "keys": Counter()}
    seen = set()
    for batch, answer in zip(batches, answers, strict=True):
        for kind in counts:
            for item, outcome in zip(batch[kind], answer[kind], strict=True):
                if (identity := item.get("sha256", item["name"])) not in seen:
                    seen.add(identity)
                    counts[kind][outcome] += 1
                    if outcome in _LEFT_OUT:
                        notes.add(item["name"], _LEFT_OUT[outcome])
    if as_json:
        return show_json({**counts, "notes": list(notes)})
    for kind, count in counts.items():
        made = "would be created" if dry_run else "created"
        say(f"{kind.capitalize()}: {count['created']} {made}, {count['unchanged']} here already.")
    remarks = "".join(f"\n- {remark}." for remark in notes)
    return note(f"What was left out or changed:{remarks}" if remarks else "Everything was carried over.")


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


def _as_yaml(config: dict[str, Any]) -> str:
    from ruamel.yaml import YAML

    writer, text = YAML(pure=True), io.StringIO()
    writer.indent(sequence=4, offset=2)
    writer.width = 1000
    writer.dump(config, text)
    return text.getvalue()
