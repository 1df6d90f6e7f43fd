"""The `slotbook ledger` commands verify, back up, restore and repair the log.

Each imports its work only when run, so that other commands start quickly.
"""

from pathlib import Path
from typing import Annotated

import typer

from cluster.cli.options import StateDir

ledger = typer.Typer(help="The ledger's log, with or without a server.", no_args_is_help=True)

ItsConfig = Annotated[
    Path | None, typer.Option("--config", help="For its `ledger` section.", show_default="as at the last start")
]
Place = Annotated[str, typer.Argument(help="A folder, s3://bucket/prefix or hf://buckets/namespace/name/prefix.")]
Endpoint = Annotated[str | None, typer.Option(help="Of that bucket's server.", show_default="that of the ledger")]


@ledger.command()
def verify(state_dir: StateDir = None, config: ItsConfig = None) -> None:
    """Replay the log, and check its checksums, its invariants and the usage journals.

    $ slotbook ledger verify --state-dir /var/lib/slotbook
    """
    from cluster.cli import ledger_work

    ledger_work.verify(config, state_dir)


@ledger.command()
def backup(to: Place, state_dir: StateDir = None, config: ItsConfig = None, endpoint: Endpoint = None) -> None:
    """Copy the records that a backup lacks, and check those that it has.

    Slotbook may be running.

    $ slotbook ledger backup /mnt/backup/slotbook
    $ slotbook ledger backup s3://backups/slotbook
    """
    from cluster.cli import ledger_work

    ledger_work.backup(config, state_dir, to, endpoint)


@ledger.command()
def restore(source: Place, state_dir: StateDir = None, config: ItsConfig = None, endpoint: Endpoint = None) -> None:
    """Copy a backup into an empty ledger.

    Or mend the records that a ledger lacks or has damaged.

    $ slotbook ledger restore /mnt/backup/slotbook
    """
    from cluster.cli import ledger_work

    ledger_work.restore(config, state_dir, source, endpoint)


@ledger.command()
def repair(
    state_dir: StateDir = None,
    config: ItsConfig = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be recovered and lost.")] = False,
) -> None:
    """Recover what can be from damaged records, and say what is lost.

    Stop Slotbook first, and try `restore` if there is a backup. The damaged files are kept.

    $ slotbook ledger repair --dry-run
    $ slotbook ledger repair --state-dir /var/lib/slotbook
    """
    from cluster.cli import ledger_work

    ledger_work.repair(config, state_dir, dry_run=dry_run)


@ledger.command()
def prepare(state_dir: StateDir = None, config: ItsConfig = None) -> None:
    """Replay the log for a new release while the earlier one still serves.

    Run it with the new release, which then starts at once. It changes nothing that the earlier one uses.

    $ slotbook ledger prepare --state-dir /var/lib/slotbook
    """
    from cluster.cli import ledger_work

    ledger_work.prepare(config, state_dir)
