"""The tenants who use the deployment. They pass what they are told on to the audit."""

import asyncio
import itertools
import re
import uuid
from collections import Counter
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

import orjson

from cluster.common.errors import Refusal
from cluster.control.bookings.records import LIVE_BOOKINGS
from cluster.control.bookings.sale import BookingRequest
from cluster.protocol.booking import NO_MODEL, Seat
from tests.simulation.audit import PREPAID, ledger_time
from tests.simulation.batches import Batches
from tests.simulation.loop import Broken, pause, require
from tests.simulation.replicas import TOKEN
from tests.simulation.waitlist import Waitlist
from tests.simulation.workspaces import CHOICE

_CREDIT = 1_500_000
"""This pays for about twenty requests, so that the balance is often at its end."""
SEAT = Seat(5, 1)
_ARGUMENTS = re.compile(r'"arguments":("(?:[^"\\]|\\.)*")')


class Reply(NamedTuple):
    ending: str
    """It is "completed", "gateway died", or an error's code."""
    tier: str | None = None
    queue_reason: str | None = None
    message: str | None = None


class Tenants:
    def __init__(self, deployment):
        self.outcomes = Counter()
        self.in_flight = 0
        self.batches, self.waitlist = Batches(deployment), Waitlist(deployment)
        self._d, self._rng, self._audit = deployment, deployment.rng, deployment.audit
        self._keys, self._numbers = {}, itertools.count()
        limits = deployment.config.gateway
        longest = min(limits.run_timeout - timedelta(seconds=5), limits.load_timeout + 2 * limits.resume_timeout)
        self.answered_within_s = int(longest.total_seconds())
        """This is before the limit that would end any run, however it was stuck."""

    async def enrol(self):
        for name, credit, limits in ((PREPAID, _CREDIT, {}), ("acme", None, {"concurrency": 6})):
            await self._d.change("tenants.create", name, credit)
            self._keys[name] = (await self._d.change("keys.create", name, None, **limits)).key
        self._audit.credits.append(_CREDIT)
        if self._d.setup.has_untrusted_host:
            await self._d.change("tenants.change", "acme", untrusted_hosts=True)

    async def chat_at_once(self):
        """Nothing has gone wrong yet, so every chat is answered. This also shows that the setup is what it says."""
        setup, entries = self._d.setup, list(self._d.entries.values())
        if setup.has_seats:
            await self.start_booking(BookingRequest("acme", "m", timedelta(seconds=45), None, SEAT))
        tenants = ["acme", PREPAID] * 3 + ["acme"] if setup.is_above_capacity else ["acme", PREPAID]
        asks = (self.ask(self._rng.choice(entries), tenant, "m", max_tokens=16) for tenant in tenants)
        replies = await asyncio.gather(*map(self._d.operator.spawn, asks))
        require(all(one.ending == "completed" for one in replies), f"unanswered, with no fault: {replies}")
        require(any(one.tier == "seat" for one in replies) == setup.has_seats, f"not as set up: {replies}")
        # A seat's replica can be full for spot work while it still has slots.
        when_full = ("slots", "seat_speed") if setup.is_above_capacity else ("slots",)
        if setup.is_above_capacity and setup.has_seats:  # The seat's replica runs, so only a full one leads to a load.
            when_full += ("loading",)
        has_waited = any(one.queue_reason in when_full for one in replies)
        require(has_waited == setup.is_above_capacity, f"not as set up: {replies}")

    async def start_booking(self, request):
        """Returns once it is active. A seat is sold only when a replica has been profiled."""
        booking = None
        for _ in range(60):
            with suppress(Refusal):
                booking = booking or await self._d.change("bookings.book", request)
            self._audit.read_on()
            if booking and self._audit.state[LIVE_BOOKINGS][booking.id].is_active:
                self._audit.note_booking(booking.id)
                await pause(0.1)  # This gives the gateways time to hear of it.
                return self._audit.state[LIVE_BOOKINGS][booking.id]
            await pause(1)
        raise Broken(f"hanging: {request} did not start")

    async def keep_busy(self):
        at_once = [1, 1, 1, 2, 6] if self._d.setup.is_above_capacity else [1]
        tenants = [PREPAID, "acme" if self._d.setup.has_untrusted_host else PREPAID, "acme"]
        while True:
            await pause(self._rng.expovariate(0.4))
            tenant, model = self._rng.choice(tenants), self._rng.choice(["m"] * 4 + ["other"])
            if self._rng.random() < 0.3:
                action = self._rng.choice([self._book, self._book, self._cancel, self._add_credit, self._add_credit])
                self._begin(self._d.operator, action(tenant, model))
            if self._rng.random() < 0.1:
                self._begin(self._d.operator, self._wait(self._rng.choice([tenant, "acme", "acme"]), model))
            if self._rng.random() < 0.15:
                self._begin(self._d.operator, self.batches.send(self._rng.choice([tenant, "acme"]), model))
            for entry in self._rng.choices(list(self._d.entries.values()), k=self._rng.choice(at_once)):
                self._begin(self._d.operator, self.ask(entry, tenant, model, may_leave=True))

    async def ask(self, entry, tenant, model, *, may_leave=False, max_tokens=None, may_stream=True):
        process, rng, run_id = entry.process, self._rng, str(uuid.UUID(int=self._rng.getrandbits(128)))
        if process.is_dead:
            return Reply("gateway died")
        body = {"model": model, "messages": [{"role": "user", "content": tenant}]}
        body["stream"] = rng.random() < 0.5 and may_stream
        body |= {"max_tokens": max_tokens or rng.choice([8, 16, 24, 64]), "stream_options": {"include_usage": True}}
        if not self._d.setup.is_continuable and rng.random() < 0.5:
            body["presence_penalty"] = 0.5
        elif rng.random() < 0.5:
            body["tools"] = [{"type": "function", "function": {"name": "write"}}]
        unread, sent = [{"type": "http.request", "body": orjson.dumps(body)}], []
        leaves_after_s = rng.uniform(0, 3) if may_leave and rng.random() < 0.1 else 1e6

        async def receive():
            if not unread:
                await pause(leaves_after_s)
            return unread.pop() if unread else {"type": "http.disconnect"}

        async def send(message):
            sent.append(message)

        headers = [(b"authorization", f"Bearer {self._keys[tenant]}".encode()), (b"x-request-id", run_id.encode())]
        scope = {"type": "http", "method": "POST", "path": "/v1/chat/completions", "headers": headers}
        answering, waited_s = process.spawn(entry.app(scope, receive, send)), 0
        while not answering.done() and not process.is_dead:
            await asyncio.wait([answering], timeout=1)
            waited_s += not process.is_paused
            require(waited_s < self.answered_within_s, f"hanging: the request {run_id} at {entry.name}")
        if answering.done():
            answering.result()
        reply = self._read(run_id, body, sent) if answering.done() else Reply("gateway died")
        self.outcomes[reply.ending] += 1
        return reply

    def _read(self, run_id, body, sent):
        content, tokens = b"".join(message.get("body", b"") for message in sent).decode(), body["max_tokens"]
        content = re.sub(r'"reasoning":"[^"]*"', "", content)  # It repeats `reasoning_content`.
        has_failed = '"error"' in content
        # A call comes once and whole, however often it was generated, and not at all in an answer that fails.
        calls = [orjson.dumps({"text": TOKEN * (tokens // 2)}).decode()] if "tools" in body and not has_failed else []
        seen = [orjson.loads(text) for text in _ARGUMENTS.findall(content)]
        require(seen == calls, f"garbled: the calls of {run_id} were {seen}")
        if has_failed:
            error = orjson.loads(content.rpartition("data:")[2])["error"]
            require(error["code"] != "internal_error", f"failed unexpectedly: {run_id}")
            return Reply(error["code"], message=error["message"])
        require(content.count(TOKEN) == tokens, f"garbled: {content.count(TOKEN)} of {tokens} tokens came in {run_id}")
        self._audit.note_answer(run_id, tokens, re.findall(r'"model":"(\w+)"', content)[-1])
        headers = {name.decode(): value.decode() for name, value in sent[0]["headers"]}
        if tier := headers.get("x-slotbook-tier"):
            self._audit.note_overflow(run_id, headers.get("x-slotbook-overflow"))
        else:  # The status went out while the request waited, and was followed by a chunk with no text.
            require(b'"delta":{"role":"assistant"}' in sent[1]["body"], f"garbled: {run_id} has no tier")
        return Reply("completed", tier or self._audit.tier_of(run_id), headers["x-slotbook-queue-reason"])

    def _begin(self, process, action):
        def end(task):
            self.in_flight -= 1
            task.cancelled() or task.result()

        self.in_flight += 1
        process.spawn(action).add_done_callback(end)

    async def _book(self, tenant, model):
        start = self._rng.choice([None, None, ledger_time() + timedelta(seconds=self._rng.randint(5, 40))])
        seat = SEAT if self._d.setup.has_seats and model == "m" and self._rng.random() < 0.6 else None
        # No two are equally long, so that the audit can tell a request that was carried out twice.
        duration = timedelta(seconds=self._rng.choice([10, 30, 120]), milliseconds=next(self._numbers))
        request = BookingRequest(tenant, model, duration, start, seat)
        if not seat and self._rng.random() < 0.4:
            request = BookingRequest(tenant, NO_MODEL, duration, start, gpus=self._rng.randint(1, 3), workspace=CHOICE)
        with suppress(Refusal):
            self._audit.note_booking((await self._d.change("bookings.book", request)).id)

    async def _wait(self, tenant, model):
        """More is asked for at one time than there is, and then some of it is given back."""
        start = ledger_time() + timedelta(seconds=self._rng.randint(10, 25))
        for _ in range(6):
            duration = timedelta(seconds=10, milliseconds=next(self._numbers))
            await self.waitlist.join(BookingRequest(tenant, model, duration, start))
        await self._cancel(tenant, model)

    async def _cancel(self, tenant, model):
        if self._audit.bookings:
            await self._d.change("bookings.cancel", booking := self._rng.choice(self._audit.bookings))
            self._audit.note_cancellation(booking)

    async def _add_credit(self, tenant, model):
        await self._d.change("tenants.add_credit", PREPAID, _CREDIT // 2)
        self._audit.credits.append(_CREDIT // 2)
