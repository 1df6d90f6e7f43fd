"""The outboxes between two starts. The file names each webhook by a hash, as its URL may be a secret."""

import logging
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from cluster.common import files
from cluster.control.webhooks.outbox import Outbox

logger = logging.getLogger(__name__)

_NAME = "outboxes.json"


class _Saved(BaseModel):
    version: Literal[1]
    outboxes: dict[str, Outbox]


def load(folder: Path) -> dict[str, Outbox] | None:
    """None if there were some and they are lost. Before the first there is no folder."""
    try:
        return _Saved.model_validate_json((folder / _NAME).read_bytes()).outboxes if folder.is_dir() else {}
    except (OSError, ValidationError):
        logger.warning("%s is missing or damaged, so webhooks may get recent notices again.", folder / _NAME)
        with suppress(OSError):  # The next save would replace it.
            (folder / _NAME).rename(folder / f"{_NAME}.{secrets.token_hex(4)}.damaged")
        return None


def damaged(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.damaged"))


def save(folder: Path, outboxes: dict[str, Outbox]) -> None:
    files.replace(folder / _NAME, _Saved(version=1, outboxes=outboxes).model_dump_json().encode())
