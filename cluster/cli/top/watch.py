"""Asks the server again and again, through the public API alone, and keeps the last answer while there is none."""

import threading
import time
from collections import deque
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

from cluster.cli.client import Client, Refused
from cluster.cli.top.sight import Entry, Sight, changes
from cluster.cli.top.traffic import Traffic
from cluster.common.clock import utc_now
from cluster.common.errors import SlotbookError

_ANSWER_WITHIN_S = 10
_MONEY_EVERY = 5
"""Looks. Each report on money has every gateway ship its usage, which the ledger must write."""
_AHEAD = timedelta(hours=24)
_BOOKING_PAGES = 3
_MOST_ENDINGS = 20
_AUDIT_AT_ONCE = 100
_LOG_LINES = 1000


class Watch:
    def __init__(self) -> None:
        """Its first look must succeed, so that a wrong address or key is an error like any other command's."""
        self._client = Client(timeout_s=_ANSWER_WITHIN_S)
        self._traffic, self._looks, self._last_audit_id = Traffic(), 0, -1
        self._log: deque[Entry] = deque(maxlen=_LOG_LINES)
        self.url = self._client.url
        self.problem: str | None = None
        self.sight = self._see(None)
        self._note(*self._audit(), *changes(None, self.sight))

    def keep_looking(self, interval_s: float, stop: threading.Event) -> None:
        """A server that is slow to answer is asked less often."""
        took_s = 0.0
        while not stop.wait(max(interval_s, 0 if self.problem else 3 * took_s)):
            began_s = time.monotonic()
            self.look()
            took_s = time.monotonic() - began_s

    def look(self) -> None:
        try:
            before, sight, audited = self.sight, self._see(self.sight), self._audit()
        except SlotbookError as error:
            if not self.problem:
                self._note(Entry(utc_now(), str(error), is_trouble=True))
            self.problem = str(error)
            if isinstance(error, Refused) and error.code == "invalid_api_key":
                with suppress(SlotbookError):  # a server on this machine has a new key at each start
                    self._client = Client(self.url, _ANSWER_WITHIN_S)
            return
        if self.problem:
            self._note(Entry(sight.at, "Slotbook answers again."))
        self.sight, self.problem = sight, None
        self._note(*audited, *changes(before, sight, self._ended(before)))

    def _note(self, *entries: Entry) -> None:
        self._log.extend(entries)
        self.log = tuple(self._log)  # another thread reads it

    def _see(self, before: Sight | None) -> Sight:
        client, now = self._client, utc_now()
        today = before.today if before and self._looks % _MONEY_EVERY and not self.problem else None
        self._looks += 1
        try:
            devices = None if before and before.is_tenant else client.get_all("devices")
        except Refused as refusal:
            if refusal.code != "operator_key_required":
                raise
            devices = None
        bookings, has_more = self._bookings(now)
        since = {"from": now.date()}
        if devices is None:
            today = today or client.get("usage", group_by="model,tier", **since)
            return Sight(now, bookings, has_more, today, is_tenant=True)
        today = today or client.get("earnings", group_by="device", **since)
        models, faults = client.get_all("models"), client.get_all("faults")
        flows = self._traffic.read(client.metrics(), time.monotonic())
        faults += [f"The gateway on {node} does not answer." for node in self._traffic.silent_nodes]
        return Sight(now, bookings, has_more, today, devices=devices, models=models, flows=flows, faults=faults)

    def _bookings(self, now: datetime) -> tuple[list[Any], bool]:
        found: list[Any] = []
        for _ in range(_BOOKING_PAGES):
            after = found[-1]["id"] if found else None
            page = self._client.get(
                "bookings", live=True, starts_before=(now + _AHEAD).isoformat(), limit=1000, after=after
            )
            found += page["data"]
            if not page["has_more"]:
                break
        return found, page["has_more"]

    def _ended(self, before: Sight) -> list[Any]:
        """Asked for one by one, to learn how they ended."""
        live, ended = {booking["id"] for booking in self.sight.bookings}, []
        with suppress(SlotbookError):
            for booking in [booking for booking in before.bookings if booking["id"] not in live][:_MOST_ENDINGS]:
                ended.append(self._client.get("bookings", booking["id"]))
        return ended

    def _audit(self) -> list[Entry]:
        """Of a burst only the latest, so that the log keeps up."""
        if self.sight.is_tenant:
            return []
        with suppress(Refused):  # an older server has no trail
            latest = self._client.get("audit", limit=_AUDIT_AT_ONCE)["data"]
            news = [entry for entry in reversed(latest) if entry["id"] > self._last_audit_id]
            self._last_audit_id = latest[0]["id"] if latest else self._last_audit_id
            return [Entry(datetime.fromisoformat(e["at"]), f"{e['by_name']}: {e['summary']}") for e in news]
        return []
