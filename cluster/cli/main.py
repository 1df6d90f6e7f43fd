"""The slotbook command. Those that run a server import it only when called, so the rest start quickly."""

import io
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from cluster.cli import audit, bookings, capacity, drain, ledger, models, reports, status, tenants
from cluster.cli.examples import move_examples_last
from cluster.cli.options import ConfigFile, StateDir
from cluster.cli.output import AsJson, note, say
from cluster.common.errors import SlotbookError, explain

DeployedConfig = Annotated[Path, typer.Option(help="A YAML file, on the head or in the job's working directory.")]
Host = Annotated[str, typer.Option(help="The address to listen on.")]
Port = Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")]
Simulate = Annotated[int, typer.Option(min=0, max=64, help="Use this many simulated 24 GiB GPUs.")]

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def slotbook(show_version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """One OpenAI-compatible endpoint with a calendar.

    On the server's machine the client commands act as the operator. Elsewhere, or as a tenant, set
    SLOTBOOK_URL and SLOTBOOK_KEY.
    """
    if show_version:
        say(version("slotbook"))
        raise typer.Exit


@app.command()
def up(
    config: ConfigFile = None,
    state_dir: StateDir = None,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    simulate: Simulate = 0,
    read_only: Annotated[bool, typer.Option("--read-only", help="Serve reports from the ledger, without Ray.")] = False,
) -> None:
    """Serve in the foreground, on an embedded Ray head.

    Ctrl+C drains and stops.

    $ slotbook up
    $ slotbook up --config slotbook.yaml --port 9000
    $ slotbook up --simulate 4 --state-dir /tmp/try
    """
    if read_only:
        from cluster.cli import read_only as reports_only

        reports_only.run(config, state_dir, host, port)
    else:
        from cluster.cli.up import run

        run(config, state_dir, host, port, simulate)


@app.command()
def deploy(config: DeployedConfig) -> None:
    """Serve on an existing Ray cluster.

    $ ray job submit -- slotbook deploy --config slotbook.yaml
    """
    from cluster.cli.deploy import deploy

    deploy(config)


@app.command()
def undeploy(config: DeployedConfig) -> None:
    """Drain, and remove Slotbook from a Ray cluster.

    $ ray job submit -- slotbook undeploy --config slotbook.yaml
    """
    from cluster.cli.deploy import undeploy

    undeploy(config)


@app.command()
def doctor(
    config: ConfigFile = None,
    state_dir: StateDir = None,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    simulate: Simulate = 0,
    fix: Annotated[bool, typer.Option("--fix", help="Install the engine and fetch the models.")] = False,
    as_json: AsJson = False,
) -> None:
    """Check this machine, without starting Ray.

    It looks at devices, engines, disk, the ledger, the port and the hub token.

    $ slotbook doctor
    $ slotbook doctor --config slotbook.yaml --fix
    """
    from cluster.cli.doctor import run

    run(config, state_dir, host, port, simulate, fix=fix, as_json=as_json)


@app.command()
def top(interval: Annotated[float, typer.Option(min=0.1, max=3600, help="Seconds between looks.")] = 2) -> None:
    """Watch devices, queues, speed, bookings and earnings.

    A tenant sees its own bookings and usage. Into a pipe it prints everything once.

    $ slotbook top
    $ slotbook top --interval 10
    $ slotbook top | grep gpu-1
    """
    from cluster.cli.top.command import run

    run(interval)


for command in (
    *(bookings.availability, bookings.book, bookings.bookings, bookings.extend, bookings.cancel),
    *(reports.statement, reports.usage, reports.earnings, reports.accounts, audit.audit),
    *(status.status, drain.drain),
):
    app.command()(command)
app.add_typer(tenants.tenant, name="tenant")
app.add_typer(tenants.key, name="key")
app.add_typer(models.model, name="model")
app.add_typer(models.device, name="device")
app.add_typer(capacity.capacity, name="capacity")
app.add_typer(capacity.maintenance, name="maintenance")
app.add_typer(ledger.ledger, name="ledger")

move_examples_last(app, "slotbook up", "slotbook book --help", "slotbook --install-completion")
move_examples_last(capacity.capacity, "slotbook capacity", "slotbook capacity set gpus_at_once=4")
for group in (tenants.tenant, tenants.key, models.model, models.device, capacity.maintenance, ledger.ledger):
    move_examples_last(group)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # names and the speed curve, on a terminal without Unicode
    try:
        app()
    except (SlotbookError, OSError) as error:
        note(f"Error: {explain(error)}")
        sys.exit(1)
