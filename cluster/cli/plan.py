"""The command `model plan`, which shows how a model would be served. It needs no server, GPU or engine."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from cluster.cli.output import AsJson, say, show_json
from cluster.common.units import format_size


def plan(
    source: Annotated[str, typer.Argument(help="A hub repository or file, or a path on this machine.")],
    gpu_memory: Annotated[str, typer.Option(metavar="SIZE", help="Of one GPU, such as 80GiB.")],
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Any key of a model, as in the YAML file.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show whether a model fits, and how it would be started.

    No weights are downloaded.

    $ slotbook model plan HuggingFaceTB/SmolLM2-135M-Instruct --gpu-memory 24GiB
    $ slotbook model plan HuggingFaceTB/SmolLM2-135M-Instruct --gpu-memory 80GiB --set slots=8 --json
    """
    from cluster.cli.planning import parse_memory, plan_model
    from cluster.config.file import model_from_settings

    made = plan_model(model_from_settings("NAME", source, settings or [], Path.cwd()), parse_memory(gpu_memory))
    show_json(made) if as_json else _show(made)


def _show(made: dict[str, Any]) -> None:
    say(made["summary"])
    if made["command"]:
        weights, kv, overhead = (format_size(made[f"{part}_bytes"]) for part in ("weights", "kv", "overhead"))
        rows = {
            "engine": made["engine"],
            "context": f"{made['context']} tokens",
            "slots": made["slots"],
            "weights": weights,
            "KV cache": f"{kv}, for {made['kv_tokens']} tokens",
            "overhead": overhead,
            "tool parser": made["tool_parser"] or "none",
            "reasoning parser": made["reasoning_parser"] or "none",
            "command": shlex.join(made["command"]),
        }
        say("\n".join(f"  {name:18}{value}" for name, value in rows.items()))
