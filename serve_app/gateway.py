"""One gateway's state, and the two loops that keep it in step with the ledger.

Requests read only what is here, so a warm one waits for no actor.
"""

import asyncio
import hmac
import logging
import secrets
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace

from cluster.clock import utc_now
from cluster.errors import Refusal, Unauthenticated, Unavailable
from cluster.ledger.actor import Ledger
from cluster.ledger.callers import Caller, new_id, sha256
from cluster.ledger.messages import LEASE_S, Report, Snapshot
from cluster.paths import Paths
from cluster.units import format_time
from serve_app.admission.rate_limits import Gate
from serve_app.checks.inspector import Inspector
from serve_app.dispatcher import Dispatcher
from serve_app.funds import Funds
from serve_app.journal import Journal
from serve_app.prober import Prober
from serve_app.read_batcher import ReadBatcher
from serve_app.upstreams import Upstreams

logger = logging.getLogger(__name__)

_REPORT_EVERY_S = 0.25
_REPORT_AT_MOST_EVERY_S = 0.02
_SHIP_EVERY_S = 5
"""Each batch is a record of the log, for ever. A report has what is newer shipped first."""
_ANSWER_WITHIN_S = 10

_NO_LEDGER = ("ledger_unavailable", "The ledger is not answering. Try again shortly.")
_STALLED = ("ledger_unwritable", "The ledger cannot be written, so no money can be set aside. Try again later.")
_DRAINING = ("draining", "Slotbook is stopping.")


class Gateway:
    def __init__(self, ledger: Ledger, paths: Paths) -> None:
        self.id = new_id("gateway")
        self.ledger = ledger
        self._secret = secrets.token_bytes(32)
        self._report_now = asyncio.Event()
        self.dispatcher = Dispatcher(self.id, self._report_now.set)
        self.funds = Funds(self._report_now.set)
        self.gates: defaultdict[str, Gate] = defaultdict(Gate)
        """By the id of a key that has rate limits."""
        self.journal = Journal(paths.journals)
        self.upstreams = Upstreams()
        self.read_batcher = ReadBatcher()
        self.prober = Prober(self.dispatcher, self.upstreams)
        self._inspector = Inspector(self.dispatcher, self.upstreams, self._report_now.set)
        self.runs_under_way = 0
        self._snapshot: Snapshot | None = None
        self._heard_s = self._shipped_s = 0.0
        self._in_contact = self._was_ready = False
        self._flushes: list[asyncio.Event] = []
        loops = (
            self._watch,
            self._report,
            self.journal.sync_forever,
            self.dispatcher.cut_off_slow_readers,
            self.prober.probe_forever,
            self._inspector.inspect_forever,
        )
        self._tasks = [asyncio.create_task(_forever(loop)) for loop in loops]

    def keep_repeating(self, turn: Callable[[], Awaitable[None]]) -> None:
        self._tasks.append(asyncio.create_task(_forever(turn)))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        await self.upstreams.close()

    @property
    def snapshot(self) -> Snapshot:
        if self._snapshot is None or time.monotonic() - self._heard_s > LEASE_S:
            raise Unavailable(*_NO_LEDGER)
        return self._snapshot

    @property
    def is_ready(self) -> bool:
        """Once ready it stays so, until it drains."""
        if (snapshot := self._snapshot) is None:
            return False
        self._was_ready |= snapshot.settled and self.journal.is_replayed and self.prober.has_probed_providers
        return self._was_ready and not snapshot.draining

    def authenticate(self, authorization: str) -> Caller:
        scheme, _, key = authorization.partition(" ")
        if scheme.lower() != "bearer" or not key.strip():
            raise Unauthenticated("missing_api_key", "Send your key in the header `Authorization: Bearer KEY`.")
        if caller := self.snapshot.callers.get(sha256(key.strip())):
            if caller.expires_at and caller.expires_at <= utc_now():
                message = f"This key expired at {format_time(caller.expires_at)}. Ask the operator for a new one."
                raise Unauthenticated("expired_api_key", message)
            return caller
        if not self._in_contact:  # it may be a key that this gateway has not heard of yet
            raise Unavailable(*_NO_LEDGER)
        raise Unauthenticated("invalid_api_key", "This key is wrong or was revoked. Ask the operator for a new one.")

    def cache_salt(self, caller: Caller) -> str:
        """Keeps one tenant from learning another's prompts by the speed of an engine's prefix cache."""
        return hmac.digest(self._secret, (caller.tenant or "").encode(), "sha256").hex()

    def require_open(self, *, booked: bool) -> None:
        if self.snapshot.draining:
            raise Unavailable(*_DRAINING)
        # A booking is paid for by time, so its requests need not wait for a disk.
        if self.journal.is_full or not (booked or self.journal.is_on_disk):
            raise Unavailable("usage_unrecorded", "Usage cannot be recorded; the server's disk may be full.")

    async def flush_usage(self) -> None:
        """So that a report asked for here includes the runs that ended here."""
        if self.journal.unshipped:
            self._flushes.append(flushed := asyncio.Event())
            self._report_now.set()
            await flushed.wait()

    async def _watch(self) -> None:
        async with asyncio.timeout(_ANSWER_WITHIN_S):
            snapshot = await self.ledger.watch(self._snapshot.version if self._snapshot else None)
        if snapshot is None:
            return
        self._snapshot, self._heard_s = snapshot, time.monotonic()
        self.dispatcher.update(snapshot.routes, snapshot.limits, snapshot.callers.values())
        if snapshot.draining:
            self.dispatcher.turn_away(Unavailable(*_DRAINING), running_too=snapshot.stopping)
        self._report_now.set()
        await self.upstreams.keep_only(replica for route in snapshot.routes.values() for replica in route.replicas)

    async def _report(self) -> None:
        """One at a time, so that each can state the whole of what this gateway holds."""
        await asyncio.sleep(_REPORT_AT_MOST_EVERY_S)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._report_now.wait(), _REPORT_EVERY_S)
        self._report_now.clear()
        flushes, self._flushes = self._flushes, []
        report = self._compose(ship=bool(flushes))
        try:
            async with asyncio.timeout(_ANSWER_WITHIN_S):
                booked, granted, is_stalled = await self.ledger.report(report)
        except Exception:
            self._in_contact = False
            self.funds.answer({}, Unavailable(*_NO_LEDGER))
            raise
        finally:
            for flushed in flushes:
                flushed.set()
        self._in_contact, self._heard_s = True, time.monotonic()
        if booked:
            del self._inspector.findings[: len(report.findings)]
        if booked and report.usage:
            self.journal.booked(report.usage)
        self.funds.answer(granted, Unavailable(*_STALLED) if is_stalled else None)

    def _compose(self, *, ship: bool) -> Report:
        snapshot, now_s = self._snapshot, time.monotonic()
        if snapshot:
            self.funds.purse.give_back(snapshot.recalled)
        usage = None
        if ship or now_s - self._shipped_s >= _SHIP_EVERY_S or self.journal.is_behind or not self.is_ready:
            usage, self._shipped_s = self.journal.next_batch(), now_s
        return Report(
            gateway=self.id,
            version=snapshot.version if snapshot else None,
            usage=usage,
            leased=self.funds.purse.held() + self.journal.charges(),
            wanted=self.funds.ask(),
            findings=tuple(self._inspector.findings),
            loads={
                replica: replace(load, checks=self._inspector.checks(replica, load.generation))
                for replica, load in self.dispatcher.loads().items()
            },
            waiting_s=self.dispatcher.waiting_s(),
            provider_faults=dict(self.prober.provider_faults),
            unfinished=self.runs_under_way + self.journal.unshipped,
            ready=self.is_ready,
        )


async def _forever(turn: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await turn()
        except (Refusal, TimeoutError) as error:
            logger.warning("The ledger did not answer: %r", error)
            await asyncio.sleep(_REPORT_EVERY_S)
        except Exception:
            logger.exception("A loop of the gateway failed, and starts again")
            await asyncio.sleep(1)
