"""Delivers one webhook's notices over HTTP, one at a time, on a task that nothing else waits for."""

import asyncio
import base64
import hmac
import logging
import socket
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from typing import NamedTuple
from urllib.parse import urlsplit

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult

from cluster.common.clock import Clock
from cluster.common.errors import SlotbookError
from cluster.common.proxies import proxy_for
from cluster.config.schema import WebhookConfig
from cluster.config.secrets import read_secret
from cluster.control.webhooks.notices import MAX_NOTICE_AGE, Notice
from cluster.control.webhooks.outbox import MAX_WAITING, Outbox

logger = logging.getLogger(__name__)

_TIMEOUT_S = 10


class DeliveryFailure(NamedTuple):
    cause: str
    retry_after: str = ""
    """The answer's `Retry-After`, if it had one."""

    def retry_at(self, now: datetime) -> datetime | None:
        """Reads a number of seconds or an HTTP date, and ignores anything else."""
        with suppress(ValueError, OverflowError):
            return now + timedelta(seconds=min(float(self.retry_after), MAX_NOTICE_AGE.total_seconds()))
        with suppress(ValueError, OverflowError):
            at = parsedate_to_datetime(self.retry_after)
            return at.replace(tzinfo=at.tzinfo or UTC).astimezone(UTC)
        return None


class WebhookSender:
    """Sends the notices in one outbox, and records there which were delivered and which failed."""

    def __init__(self, webhook: WebhookConfig, outbox: Outbox, clock: Clock) -> None:
        self.webhook = webhook
        self.outbox = outbox
        self._clock = clock
        self._resolver = ThreadResolver()
        self._sending: asyncio.Task[None] | None = None
        self._failure: str | None = None

    @property
    def faults(self) -> Iterator[str]:
        """Yields what the operator should hear of this webhook."""
        name, waiting = f"The webhook at {self._host}", len(self.outbox.waiting)
        try:
            read_secret(self.webhook)
        except SlotbookError as error:
            yield f"{name} is sent nothing. {error}"
        if self._failure and waiting:
            yield f"{name} fails: {self._failure}. Notices waiting: {waiting}. Check its receiver and its url."
        if waiting >= MAX_WAITING:
            yield f"{name} has {waiting} notices waiting, and gets no new ones until its receiver takes some."
        if self.outbox.given_up:
            yield f"{name} did not take notices in time. Given up: {self.outbox.given_up}. Check its receiver."

    def send(self, notices: Sequence[Notice]) -> None:
        """Starts to send the notices in the background, unless earlier ones are still being sent."""
        if notices and (self._sending is None or self._sending.done()):
            self._sending = asyncio.create_task(self._send(notices))

    async def close(self) -> None:
        if self._sending:
            self._sending.cancel()
            await asyncio.wait([self._sending])
        await self._resolver.close()

    @property
    def _host(self) -> str:
        """Returns the only part of the URL that may be shown. The rest is often a secret."""
        return urlsplit(self.webhook.url).netloc.rpartition("@")[2]

    async def _send(self, notices: Sequence[Notice]) -> None:
        """Sends the notices until one fails, so that a receiver in trouble gets only one request for each tick."""
        try:
            secret = read_secret(self.webhook)
        except SlotbookError:  # `faults` tells the operator why.
            return
        for notice in notices:
            waiting = self.outbox.waiting.get(notice.id)
            if not waiting or waiting.try_at > self._clock():  # The previous task has already tried it.
                continue
            body = notice.body.encode()
            headers = signed_headers(secret, notice.id, body, self._clock())
            if failure := await post(self.webhook.url, headers, body, self._resolver):
                if failure.cause != self._failure:
                    logger.warning("The webhook at %s fails: %s.", self._host, failure.cause)
                self._failure, now = failure.cause, self._clock()
                self.outbox.failed(notice, now, failure.retry_at(now))
                return
            self.outbox.delivered(notice)
            if not any(each.attempts for each in self.outbox.waiting.values()):
                self._failure = None


class ThreadResolver(AbstractResolver):
    """Resolves names on a thread of its own.

    aiohttp's resolver uses the event loop's threads, where a name that hangs would hold up the ledger's writes.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "webhook")

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        lookup = self._thread.submit(socket.getaddrinfo, host, port, family, socket.SOCK_STREAM)
        return [
            ResolveResult(hostname=host, host=str(at[0]), port=port, family=kind, proto=proto, flags=0)
            for kind, _, proto, _, at in await asyncio.wrap_future(lookup)
        ]

    async def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)


async def post(url: str, headers: Mapping[str, str], body: bytes, resolver: ThreadResolver) -> DeliveryFailure | None:
    """Makes one attempt at a delivery. Returns why it failed, or None if it succeeded.

    The response's body is never read. aiohttp's errors quote the URL, so none of their text is passed on.
    """
    try:
        async with (
            asyncio.timeout(_TIMEOUT_S),
            aiohttp.ClientSession(connector=aiohttp.TCPConnector(resolver=resolver), auto_decompress=False) as session,
            session.post(url, data=body, headers=headers, allow_redirects=False, proxy=proxy_for(url)) as answer,
        ):
            if 200 <= answer.status < 300:
                return None
            more = ", and redirects are not followed" * (300 <= answer.status < 400)
            return DeliveryFailure(f"it answered {answer.status}{more}", answer.headers.get("retry-after", ""))
    except TimeoutError:
        return DeliveryFailure(f"it did not answer within {_TIMEOUT_S} s")
    except aiohttp.ClientSSLError:
        return DeliveryFailure("its TLS or its certificate was not accepted")
    except aiohttp.ClientConnectorDNSError:
        return DeliveryFailure("its name was not found")
    except aiohttp.ClientConnectorError:
        return DeliveryFailure("no connection could be made")
    except Exception as error:
        return DeliveryFailure(f"the request failed with {type(error).__name__}")


def signed_headers(secret: bytes, notice_id: str, body: bytes, now: datetime) -> dict[str, str]:
    """Returns an attempt's headers. As in Standard Webhooks, the signature covers the id, the time and the body."""
    timestamp = str(int(now.timestamp()))
    signature = hmac.digest(secret, f"{notice_id}.{timestamp}.".encode() + body, "sha256")
    return {
        "content-type": "application/json",
        "webhook-id": notice_id,
        "webhook-timestamp": timestamp,
        "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
    }
