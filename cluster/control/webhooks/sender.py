"""Delivers one webhook's notices, one at a time, on a task that nothing else waits for."""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from urllib.parse import urlsplit

from cluster.common.clock import Clock
from cluster.common.errors import SlotbookError
from cluster.config.schema import WebhookConfig
from cluster.control.webhooks.notices import Notice
from cluster.control.webhooks.outbox import MOST_WAITING, Outbox
from cluster.control.webhooks.post import Resolver, post
from cluster.control.webhooks.signing import read_secret, signed_headers

logger = logging.getLogger(__name__)


class Sender:
    def __init__(self, webhook: WebhookConfig, outbox: Outbox, clock: Clock) -> None:
        self.webhook = webhook
        self.outbox = outbox
        self._clock = clock
        self._resolver = Resolver()
        self._sending: asyncio.Task[None] | None = None
        self._failure: str | None = None

    @property
    def faults(self) -> Iterator[str]:
        name, waiting = f"The webhook at {self._host}", len(self.outbox.waiting)
        try:
            read_secret(self.webhook)
        except SlotbookError as error:
            yield f"{name} is sent nothing. {error}"
        if self._failure and waiting:
            yield f"{name} fails: {self._failure}. Notices waiting: {waiting}. Check its receiver and its url."
        if waiting >= MOST_WAITING:
            yield f"{name} has {waiting} notices waiting, and gets no new ones until its receiver takes some."
        if self.outbox.given_up:
            yield f"{name} did not take notices in time. Given up: {self.outbox.given_up}. Check its receiver."

    def send(self, notices: Sequence[Notice]) -> None:
        if notices and (self._sending is None or self._sending.done()):
            self._sending = asyncio.create_task(self._send(notices))

    async def close(self) -> None:
        if self._sending:
            self._sending.cancel()
            await asyncio.wait([self._sending])
        await self._resolver.close()

    @property
    def _host(self) -> str:
        """The rest of the URL is often a secret."""
        return urlsplit(self.webhook.url).netloc.rpartition("@")[2]

    async def _send(self, notices: Sequence[Notice]) -> None:
        """Until one fails, so that a receiver in trouble gets one request a look."""
        try:
            secret = read_secret(self.webhook)
        except SlotbookError:  # `faults` says why
            return
        for notice in notices:
            waiting = self.outbox.waiting.get(notice.id)
            if not waiting or waiting.try_at > self._clock():  # the task before this one got to it
                continue
            body = notice.body.encode()
            headers = signed_headers(secret, notice.id, body, self._clock())
            if failure := await post(self.webhook.url, headers, body, self._resolver):
                if failure != self._failure:
                    logger.warning("The webhook at %s fails: %s.", self._host, failure)
                self._failure = failure
                self.outbox.failed(notice, self._clock())
                return
            self.outbox.delivered(notice)
            if not any(each.attempts for each in self.outbox.waiting.values()):
                self._failure = None
