"""What the ledger holds of webhooks. A look only decides; saving and sending go on behind it."""

import asyncio
import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from cluster.common.clock import Clock
from cluster.common.errors import explain
from cluster.config.schema import WebhookConfig
from cluster.control.webhooks import outbox_file
from cluster.control.webhooks.outbox import Outbox
from cluster.control.webhooks.scene import Rounds, Scene, View
from cluster.ledger.state import LedgerState
from cluster.protocol.reconcile import ActualState

if TYPE_CHECKING:
    from cluster.control.webhooks.sender import Sender


class Notifier:
    def __init__(self, folder: Path, clock: Clock) -> None:
        self._folder = folder
        self._clock = clock
        self._rounds = Rounds()
        self._senders: dict[str, Sender] = {}
        self._removed: list[Sender] = []
        self._saved: dict[str, Outbox] | None = None
        self._is_open = False
        self._saving: asyncio.Task[None] | None = None
        self._disk_fault: str | None = None
        self._damaged: list[Path] = []

    @property
    def faults(self) -> list[str]:
        of_senders = (fault for sender in self._senders.values() for fault in sender.faults)
        damage = (
            f"{path} is damaged, so webhooks may have missed notices or got some again. Move it away to clear this."
            for path in self._damaged
            if path.exists()
        )
        return list(filter(None, (self._disk_fault, *damage, *of_senders)))

    def look(
        self,
        webhooks: Sequence[WebhookConfig],
        state: LedgerState,
        observed: ActualState | None,
        view: View,
        now: datetime,
    ) -> None:
        """About once a second, and never within a trial of the books. `view` shows a booking as the API does."""
        if not webhooks and not self._is_open:
            return
        self._configure(dict(_named(webhooks)))
        scene = Scene(state, observed, view, self._rounds, now)
        for sender in self._senders.values():
            sender.outbox.look(sender.webhook, scene)
        if self._saving is None or self._saving.done():
            self._saving = asyncio.create_task(self._save_and_send())

    async def close(self) -> None:
        """It waits for no receiver. What was under way is sent again after the next start."""
        if self._saving:
            await asyncio.wait([self._saving])
        for sender in (*self._senders.values(), *self._removed):
            await sender.close()
        if self._is_open:
            await self._save()

    def _configure(self, webhooks: dict[str, WebhookConfig]) -> None:
        from cluster.control.webhooks.sender import Sender

        found: dict[str, Outbox] = {}
        if not self._is_open:
            self._saved, self._is_open = outbox_file.load(self._folder), True
            self._damaged = outbox_file.damaged(self._folder)
            # With empty marks, all that the books still show is told again: better twice than never.
            found = {name: Outbox(marks={}) for name in webhooks} if self._saved is None else self._saved
        self._removed += [self._senders.pop(name) for name in self._senders.keys() - webhooks.keys()]
        for name, webhook in webhooks.items():
            if name not in self._senders:
                self._senders[name] = Sender(webhook, found.get(name, Outbox()).copy(), self._clock)
            self._senders[name].webhook = webhook

    async def _save_and_send(self) -> None:
        """In that order, so that a notice which is sent again after a crash has the id that it had."""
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
                await asyncio.to_thread(outbox_file.save, self._folder, outboxes)
            self._saved, self._disk_fault = outboxes, None
        except OSError as error:
            self._disk_fault = f"Webhooks' notices cannot be saved, so a restart may repeat some. {explain(error)}"


def _named(webhooks: Sequence[WebhookConfig]) -> Iterator[tuple[str, WebhookConfig]]:
    """By URL, so that a webhook keeps its outbox when its place in the list or its other settings change."""
    seen: Counter[str] = Counter()
    for webhook in webhooks:
        seen[webhook.url] += 1
        yield hashlib.sha256(f"{seen[webhook.url]} {webhook.url}".encode()).hexdigest()[:16], webhook
