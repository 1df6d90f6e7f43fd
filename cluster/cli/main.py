"""The entry point of the `slotbook` command, which registers every subcommand.

The server commands are declared here but import their work only when they run, so that the client commands start
quickly.
"""

import inspect
import io
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from cluster.cli import (
    batches,
    bookings,
    capacity,
    configuration,
    drain,
    host_earnings,
    hosting,
    hosts,
    invoices,
    ledger,
    members,
    models,
    rentals,
    reports,
    requests,
    status,
    tenants,
    waitlist,
    workspaces,
)
from cluster.cli.imports import importing
from cluster.cli.options import ConfigFile, StateDir
from cluster.cli.output import AsJson, note, say
from cluster.common.errors import SlotbookError, explain

DeployedConfig = Annotated[Path, typer.Option(help="A YAML file, on the head or in the job's working directory.")]
Host = Annotated[str, typer.Option(help="The address to listen on.")]
Port = Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")]
TlsPort = Annotated[
    int | None, typer.Option(min=1, max=65535, help="Also serve HTTPS on this port, to other machines too.")
]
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
    tls_port: TlsPort = None,
    simulate: Simulate = 0,
    read_only: Annotated[bool, typer.Option("--read-only", help="Serve reports from the ledger, without Ray.")] = False,
) -> None:
    """Serve in the foreground, on an embedded Ray head.

    Ctrl+C drains and stops.

    $ slotbook up
    $ slotbook up --config slotbook.yaml --port 9000
    $ slotbook up --tls-port 8443
    $ slotbook up --simulate 4 --state-dir /tmp/try
    """
    from cluster.cli.up import run, serve_read_only

    if read_only and tls_port:
        raise SlotbookError("--read-only serves no TLS. Leave out --tls-port.")
    if read_only:
        serve_read_only(config, state_dir, host, port)
    else:
        run(config, state_dir, host, port, simulate, tls_port)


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
    gpu_trial: Annotated[
        bool,
        typer.Option("--gpu-trial", help="Instead, serve and flood a model for up to ten minutes, and write a report."),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Check this machine. Only --gpu-trial starts Ray.

    It looks at devices, engines, disk, the ledger, the port and the hub token.

    $ slotbook doctor
    $ slotbook doctor --config slotbook.yaml --fix
    $ slotbook doctor --config slotbook.yaml --gpu-trial
    """
    from cluster.cli.doctor import run
    from cluster.cli.trial.command import run as run_trial

    if fix or not gpu_trial:
        run(config, state_dir, host, port, simulate, fix=fix, as_json=as_json and not gpu_trial)
    if gpu_trial:
        run_trial(config, simulate, as_json=as_json)


@app.command()
def top(interval: Annotated[float, typer.Option(min=0.1, max=3600, help="Seconds between refreshes.")] = 2) -> None:
    """Watch devices, queues, speed, bookings and earnings.

    A tenant sees its own bookings and usage. Into a pipe it prints everything once.

    $ slotbook top
    $ slotbook top --interval 10
    $ slotbook top | grep gpu-1
    """
    from cluster.cli.top.command import run

    run(interval)


def _move_examples_to_epilog(group: typer.Typer) -> None:
    """Moves the `$ ` lines that end each command's docstring to the end of its help.

    They are not wrapped there, so they can be pasted. The group's own help shows the first example of each command.
    """
    first_examples = []
    for command in group.registered_commands:
        command.help, *examples = (inspect.getdoc(command.callback) or "").split("\n$ ")
        command.epilog = _examples_section(examples)
        first_examples += examples[:1]
    group.info.epilog = _examples_section(first_examples)


def _examples_section(examples: list[str]) -> str:
    return "\n  ".join(["\b\nExamples:", *examples])  # The \b tells Click not to wrap the paragraph.


for command in (
    *(bookings.availability, bookings.book, bookings.bookings, bookings.extend, bookings.cancel),
    *(waitlist.waitlist, waitlist.withdraw),
    *(reports.statement, reports.usage, reports.earnings, reports.accounts, reports.audit),
    *(batches.batch, batches.batches, batches.files),
    *(requests.request, requests.requests),
    *(status.status, drain.drain, configuration.reload, configuration.certificate),
    hosting.join,
):
    app.command()(command)
_move_examples_to_epilog(app)
hosts.host.command("earnings")(host_earnings.list_accounts)
hosts.host.command("statement")(host_earnings.host_statement)
hosts.host.command()(host_earnings.payout)
hosts.host.command()(host_earnings.reverse_payout)
for name, group in {
    "workspace": workspaces.workspace,
    "tenant": tenants.tenant,
    "member": members.member,
    "key": tenants.key,
    "model": models.model,
    "provider-key": configuration.provider_key,
    "device": models.device,
    "host": hosts.host,
    "hosting": hosting.hosting,
    "rental": rentals.rental,
    "capacity": capacity.capacity,
    "maintenance": capacity.maintenance,
    "invoice": invoices.invoice,
    "ledger": ledger.ledger,
    "import": importing,
}.items():
    app.add_typer(group, name=name)
    _move_examples_to_epilog(group)
app.info.epilog = _examples_section(["slotbook up", "slotbook book --help", "slotbook --install-completion"])
capacity.capacity.info.epilog = _examples_section(["slotbook capacity", "slotbook capacity set gpus_at_once=4"])


def main() -> None:
    """Runs the command. An expected failure is printed as one message and exits with status 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Names and the speed curve must not fail on a terminal without Unicode.
        sys.stdout.reconfigure(errors="replace")
    try:
        app()
    except (SlotbookError, OSError) as error:
        note(f"Error: {explain(error)}")
        sys.exit(1)
