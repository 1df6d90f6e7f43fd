"""Installs a model's engine and fetches its files in the foreground, for `up` and `doctor --fix`."""

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, TaskID, TextColumn, TimeRemainingColumn
from rich.progress import Progress as Bars

from cluster.cli.output import note
from cluster.common.paths import Paths
from cluster.common.text import printable
from cluster.common.units import MIB
from cluster.config.models import ModelConfig
from cluster.engines.adapter import adapter_for
from cluster.models.prepare import ModelFit, fetch_for
from cluster.models.store import ModelStore
from cluster.protocol.models import FetchProgress

_MIN_BYTES_FOR_BAR = 8 * MIB


def install_and_fetch(model: ModelConfig, fitting: ModelFit, store: ModelStore, paths: Paths) -> None:
    """Installs the engine and fetches the files if they are missing, with a progress bar for each large file."""
    adapter = adapter_for(fitting.engine)
    if adapter.find(paths, fitting.device) is None:
        if adapter.installs_itself:
            note(f"Installing the engine {fitting.engine}")
        adapter.install(paths, fitting.device)
        note("")  # The installer's last progress bar does not end its line.

    columns = TextColumn("{task.description}", markup=False), BarColumn(), DownloadColumn(True), TimeRemainingColumn()
    bars = Bars(*columns, console=Console(stderr=True))
    tasks: dict[str, TaskID] = {}

    def show(progress: FetchProgress) -> None:
        if progress.total_bytes < _MIN_BYTES_FOR_BAR:
            return
        label = printable(f"{progress.step.capitalize()} {progress.file}")
        if not tasks:
            note(f"Preparing {model.source}")
            bars.start()
        if label not in tasks:
            tasks[label] = bars.add_task(label, total=progress.total_bytes)
        bars.update(tasks[label], completed=progress.done_bytes)

    try:
        fetch_for(store, model, fitting.device, fitting.metadata, show)
    finally:
        if tasks:
            bars.stop()
