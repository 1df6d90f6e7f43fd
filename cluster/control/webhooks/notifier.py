"""Runs all the webhooks for the ledger, and saves their outboxes between starts."""

import asyncio
import logging
import secrets
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pydantic import BaseModel, ValidationError

from cluster.common import files
from cluster.common.clock import Clock
from cluster.common.errors import explain
from cluster.config.schema import WebhookConfig
from cluster.control.webhooks.outbox import Outbox
from cluster.control.webhooks.snapshot import RiskRotation, View, WebhookSnapshot
from cluster.ledger.state import LedgerState
from cluster.protocol.actual_state import ActualState
from cluster.protocol.callers import sha256

if TYPE_CHECKING:
    from cluster.control.webhooks.sender import WebhookSender

logger = logging.getLogger(__name__)

_FILE_NAME = "outboxes.json"


class _OutboxFile(BaseModel):
    """The saved outboxes. Each webhook is named by a hash, as its URL may be a secret."""

    version: Literal[1]
    outboxes: dict[str, Outbox]


class Notifier:
    """Keeps a sender and an outbox for each configured webhook.

    The ledger's call only decides what is due. Saving and sending go on in the background, so that neither a slow disk
    nor a slow receiver delays the ledger.
    """

    def __init__(self, folder: Path, clock: Clock) -> None:
        self._folder = folder
        self._clock = clock
        self._rotation = RiskRotation()
        self._senders: dict[str, WebhookSender] = {}
        self._removed: list[WebhookSender] = []
        self._saved: dict[str, Outbox] | None = None
        self._is_open = False
        self._saving: asyncio.Task[None] | None = None
        self._disk_fault: str | None = None
        self._damaged: list[Path] = []

    @property
    def faults(self) -> list[str]:
        """Returns what the operator should hear of any webhook."""
        of_senders = (fault for sender in self._senders.values() for fault in sender.faults)
        damage = (
            f"{path} is damaged, so webhooks may have missed notices or got some again. Move it away to clear this."
            for path in self._damaged
            if path.exists()
        )
        return list(filter(None, (self._disk_fault, *damage, *of_senders)))

    def tick(
        self,
        webhooks: Sequence[WebhookConfig],
        state: LedgerState,
        actual: ActualState | None,
        view: View,
        now: datetime,
    ) -> None:
        """Queues the notices that have become due, and starts to save and send them.

        Call it about once a second, and never while a change is being tried on the state, since that may be taken back.
        """
        if not webhooks and not self._is_open:
            return
        self._configure(dict(_named(webhooks)))
        snapshot = WebhookSnapshot(state, actual, view, self._rotation, now)
        for sender in self._senders.values():
            sender.outbox.refresh(sender.webhook, snapshot)
        if self._saving is None or self._saving.done():
            self._saving = asyncio.create_task(self._save_and_send())

    async def close(self) -> None:
        """Saves the outboxes without waiting for any receiver. A notice in flight is sent again after a restart."""
        if self._saving:
            await asyncio.wait([self._saving])
        for sender in (*self._senders.values(), *self._removed):
            await sender.close()
        if self._is_open:
            await self._save()

    def _configure(self, webhooks: dict[str, WebhookConfig]) -> None:
        """Adds and removes senders to match the configuration. The first call also loads the saved outboxes."""
        # The ledger imports aiohttp only if there is a webhook.
        from cluster.control.webhooks.sender import WebhookSender

        found: dict[str, Outbox] = {}
        if not self._is_open:
            self._saved, self._is_open = _load_outboxes(self._folder), True
            self._damaged = sorted(self._folder.glob("*.damaged"))
            # If the file is lost, all that the state still shows is told again, since twice is better than never.
            found = {name: Outbox(marks={}) for name in webhooks} if self._saved is None else self._saved
        self._removed += [self._senders.pop(name) for name in self._senders.keys() - webhooks.keys()]
        for name, webhook in webhooks.items():
            if name not in self._senders:
                self._senders[name] = WebhookSender(webhook, found.get(name, Outbox()).copy(), self._clock)
            self._senders[name].webhook = webhook

    async def _save_and_send(self) -> None:
        """Saves before it sends, so that a notice which is sent again after a crash has the id that it had."""
        while self._removed:
            await self._removed.pop().close()
        due = {sender: sender.outbox.due(self._clock()) for sender in self._senders.values()}
        await self._save()
        for sender in self._senders.values():
            sender.send(due.get(sender, ()))

    async def _save(self) -> None:
        outboxes = {name: sender.outbox.copy() for name, sender in self._senders.items()}
        try:
            if outboxes != self._saved:
                await asyncio.to_thread(_save_outboxes, self._folder, outboxes)
            self._saved, self._disk_fault = outboxes, None
        except OSError as error:
            self._disk_fault = f"Webhooks' notices cannot be saved, so a restart may repeat some. {explain(error)}"


def _named(webhooks: Sequence[WebhookConfig]) -> Iterator[tuple[str, WebhookConfig]]:
    """Names each webhook by its URL, so that it keeps its outbox when its position or its other settings change."""
    seen: Counter[str] = Counter()
    for webhook in webhooks:
        seen[webhook.url] += 1
        yield sha256(f"{seen[webhook.url]} {webhook.url}")[:16], webhook


def _save_outboxes(folder: Path, outboxes: dict[str, Outbox]) -> None:
    files.replace(folder / _FILE_NAME, _OutboxFile(version=1, outboxes=outboxes).model_dump_json().encode())


def _load_outboxes(folder: Path) -> dict[str, Outbox] | None:
    """Returns the saved outboxes, or None if they are lost. If none were ever saved, there is no folder."""
    file = folder / _FILE_NAME
    try:
        return _OutboxFile.model_validate_json(file.read_bytes()).outboxes if folder.is_dir() else {}
    except (OSError, ValidationError):
        logger.warning("%s is missing or damaged, so webhooks may get recent notices again.", file)
        with suppress(OSError):  # The damaged file is kept aside, or the next save would replace it.
            file.rename(f"{file}.{secrets.token_hex(4)}.damaged")
        return None
