"""Keeps entries on the waitlist throughout the run, and checks in the log that it kept its promises."""

import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import timedelta
from functools import partial

from cluster.booking.pricing import time_charge
from cluster.control.bookings.records import BookingMade
from cluster.control.waitlist.records import WaitlistJoined, WaitlistLeft
from cluster.ledger.records import Event
from loadtest.chaos.client import BOOKER, CallFailed
from loadtest.chaos.deployment import BOOKED, ChaosDeployment
from loadtest.chaos.load import HOURS, Booker
from loadtest.ray_cluster import Node

_MOST_WAITING = 6


class Waiter(Booker):
    """Waits for the hours that the booker keeps taking and giving back, and cancels what it is given."""

    def __init__(self, deployment: ChaosDeployment, seed: int) -> None:
        super().__init__(deployment, seed + 1)
        self._joined: list[str] = []

    def wrong_entries(self, events: list[Event]) -> Iterator[str]:
        logged = [event.entry for event in events if isinstance(event, WaitlistJoined)]
        yield from (
            f"The entry {one} is in the log {logged.count(one)} times."
            for one in self._joined
            if logged.count(one) != 1
        )
        yield from broken_promises(events)

    def _work(self) -> None:
        while not self._stop.wait(1):
            if len(self._live) < _MOST_WAITING:
                start = self._first_hour + timedelta(hours=self._chance.randrange(HOURS))
                deadline = start + timedelta(hours=self._chance.choice([1, 2]))
                body = {"model": BOOKED, "duration": "1h", "start": start.isoformat(), "deadline": deadline.isoformat()}
                self._retry(partial(self._join, body, str(uuid.uuid4())))
            else:
                self._retry(partial(self._leave, self._live.pop(0)))

    def _join(self, body: dict[str, str], key: str, via: Node) -> None:
        entry = self._client.call("POST", "/waitlist", body, via=via, who=BOOKER, idempotency_key=key)["id"]
        self._joined.append(entry)
        self._live.append(entry)

    def _leave(self, entry: str, via: Node) -> None:
        with suppress(CallFailed):  # It may have been booked.
            self._client.call("DELETE", f"/waitlist/{entry}", via=via)
        if (shown := self._client.call("GET", f"/waitlist/{entry}", via=via))["state"] == "waiting":
            raise CallFailed("no answer")
        if shown["booking"]:
            self._client.cancel(shown["booking"], via)


def broken_promises(events: Iterable[Event]) -> Iterator[str]:
    """Checks that an entry is booked at most once, within its terms, and after any earlier one that fits there."""
    waiting: dict[str, WaitlistJoined] = {}
    for event in events:
        if isinstance(event, WaitlistJoined):
            waiting[event.entry] = event
        elif isinstance(event, WaitlistLeft) and not waiting.pop(event.entry, None):
            yield f"The entry {event.entry} ended twice."
        elif isinstance(event, BookingMade) and event.waited:
            order = list(waiting)
            if not (entry := waiting.pop(event.waited.entry, None)):
                yield f"The entry {event.waited.entry} was booked after it had ended."
            elif not _would_do(event, entry) or event.end - event.start != entry.request.duration:
                yield f"The entry {entry.entry} was booked outside its window or above its price."
            elif event.waited.no_fee_until:
                earlier = (waiting[name] for name in order[: order.index(entry.entry)])
                overtaken = (one for one in earlier if _is_part_of(one, entry) and _would_do(event, one))
                yield from (f"The entry {entry.entry} was booked ahead of {one.entry}." for one in overtaken)


def _would_do(made: BookingMade, entry: WaitlistJoined) -> bool:
    request = entry.request
    price = made.opening_nanos + time_charge(made.hour_nanos, request.duration)
    return (request.start or made.start) <= made.start <= entry.latest_start and price <= (request.max_price_nanos or 0)


def _is_part_of(first: WaitlistJoined, second: WaitlistJoined) -> bool:
    """Says whether the first entry asks for the same as the second, for no longer and with no more notice."""
    times = {"start": None, "duration": timedelta(0), "max_price_nanos": None}
    is_same = {**vars(first.request), **times} == {**vars(second.request), **times}
    return is_same and first.request.duration <= second.request.duration and first.notice <= second.notice
