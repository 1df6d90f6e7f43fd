"""What a deployed ledger must know again when Ray restarts it, and that is not for the log."""

import logging
import pickle
from contextlib import suppress
from dataclasses import dataclass

from cluster.common import files
from cluster.common.errors import explain
from cluster.common.paths import Paths
from cluster.config.schema import Config
from cluster.protocol.callers import BootInfo
from cluster.protocol.reconcile import ActualState, ReconcileStatus

logger = logging.getLogger(__name__)

_FILE = "ledger.memo"


@dataclass(frozen=True)
class Memo:
    """Ray would hand the ledger the first driver's configuration, and there may be no driver to say what runs."""

    boot: BootInfo
    config: Config
    observed: ActualState | None = None
    outlook: ReconcileStatus | None = None

    @classmethod
    def find(cls, paths: Paths, boot: BootInfo) -> "Memo | None":
        with suppress(FileNotFoundError):  # the run folder is private, and lasts no longer than this code runs
            memo: Memo = pickle.loads((paths.run / _FILE).read_bytes())
            return memo if memo.boot.id == boot.id else None
        return None

    def save(self, paths: Paths) -> None:
        files.replace(paths.run / _FILE, pickle.dumps(self))

    def try_to_save(self, paths: Paths) -> None:
        try:
            self.save(paths)
        except OSError as error:
            logger.error("The ledger could not note what runs. %s", explain(error))
