"""Polls the server through the public API, and keeps the last snapshot while the server does not answer."""

import threading
import time
from collections import deque
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

from cluster.cli.client import ApiError, Client
from cluster.cli.top.snapshot import LogLine, TopSnapshot, changes
from cluster.cli.top.traffic import TrafficTracker
from cluster.common.clock import utc_now
from cluster.common.errors import SlotbookError

_TIMEOUT_S = 10
_POLLS_PER_MONEY_REPORT = 5
"""Money is fetched less often, since each report makes every gateway send usage that the ledger must write."""
_BOOKINGS_AHEAD = timedelta(hours=24)
_MAX_BOOKING_PAGES = 3
_MAX_ENDED_BOOKINGS = 20
_MAX_AUDIT_ENTRIES = 100
_MAX_LOG_LINES = 1000


class Poller:
    """Holds the latest `snapshot`, the `log` of changes, and the `problem` that made the last poll fail, if any."""

    def __init__(self) -> None:
        """Polls once, and raises if that fails, so that a wrong address or key is an error as in any other command."""
        self._client = Client(timeout_s=_TIMEOUT_S)
        self._traffic, self._polls, self._last_audit_id = TrafficTracker(), 0, -1
        self._log: deque[LogLine] = deque(maxlen=_MAX_LOG_LINES)
        self.url = self._client.url
        self.problem: str | None = None
        self.snapshot = self._fetch_snapshot(None)
        self._add_to_log(*self._new_audit_lines(), *changes(None, self.snapshot))

    def keep_polling(self, interval_s: float, stop: threading.Event) -> None:
        """Polls until `stop` is set. A server that is slow to answer is polled less often."""
        took_s = 0.0
        while not stop.wait(max(interval_s, 0 if self.problem else 3 * took_s)):
            began_s = time.monotonic()
            self.poll()
            took_s = time.monotonic() - began_s

    def poll(self) -> None:
        try:
            before, snapshot, audited = self.snapshot, self._fetch_snapshot(self.snapshot), self._new_audit_lines()
        except SlotbookError as error:
            if not self.problem:
                self._add_to_log(LogLine(utc_now(), str(error), is_problem=True))
            self.problem = str(error)
            if isinstance(error, ApiError) and error.code == "invalid_api_key":
                with suppress(SlotbookError):  # A server on this machine has a new key after each start.
                    self._client = Client(self.url, _TIMEOUT_S)
            return
        if self.problem:
            self._add_to_log(LogLine(snapshot.at, "Slotbook answers again."))
        self.snapshot, self.problem = snapshot, None
        self._add_to_log(*audited, *changes(before, snapshot, self._ended_bookings(before)))

    def _add_to_log(self, *lines: LogLine) -> None:
        self._log.extend(lines)
        self.log = tuple(self._log)  # The thread that draws reads this copy.

    def _fetch_snapshot(self, before: TopSnapshot | None) -> TopSnapshot:
        """Fetches everything that is shown. A key that may not list the devices is taken for a tenant's."""
        client, now = self._client, utc_now()
        today = before.today if before and self._polls % _POLLS_PER_MONEY_REPORT and not self.problem else None
        self._polls += 1
        try:
            devices = None if before and before.is_tenant else client.get_all("devices")
        except ApiError as refusal:
            if refusal.code != "operator_key_required":
                raise
            devices = None
        bookings, has_more = self._fetch_bookings(now)
        since = {"from": now.date()}
        if devices is None:
            today = today or client.get("usage", group_by="model,tier", **since)
            return TopSnapshot(now, bookings, has_more, today, is_tenant=True)
        today = today or client.get("earnings", group_by="device", **since)
        models, faults = client.get_all("models"), client.get_all("faults")
        traffic = self._traffic.read(client.metrics(), time.monotonic())
        faults += [f"The gateway on {node} does not answer." for node in self._traffic.silent_nodes]
        return TopSnapshot(
            now, bookings, has_more, today, devices=devices, models=models, traffic=traffic, faults=faults
        )

    def _fetch_bookings(self, now: datetime) -> tuple[list[Any], bool]:
        """Returns the bookings that are under way or start soon, and whether there are more than were fetched."""
        found: list[Any] = []
        for _ in range(_MAX_BOOKING_PAGES):
            after = found[-1]["id"] if found else None
            page = self._client.get(
                "bookings", live=True, starts_before=(now + _BOOKINGS_AHEAD).isoformat(), limit=1000, after=after
            )
            found += page["data"]
            if not page["has_more"]:
                break
        return found, page["has_more"]

    def _ended_bookings(self, before: TopSnapshot) -> list[Any]:
        """Fetches the bookings that have left the list since `before`, one by one, to learn how they ended."""
        live, ended = {booking["id"] for booking in self.snapshot.bookings}, []
        with suppress(SlotbookError):
            for booking in [booking for booking in before.bookings if booking["id"] not in live][:_MAX_ENDED_BOOKINGS]:
                ended.append(self._client.get("bookings", booking["id"]))
        return ended

    def _new_audit_lines(self) -> list[LogLine]:
        """Returns the audit entries since the last poll. Of a burst it takes only the latest, so the log keeps up."""
        if self.snapshot.is_tenant:
            return []
        latest = self._client.get("audit", limit=_MAX_AUDIT_ENTRIES)["data"]
        unseen = [entry for entry in reversed(latest) if entry["id"] > self._last_audit_id]
        self._last_audit_id = latest[0]["id"] if latest else self._last_audit_id
        return [LogLine(datetime.fromisoformat(e["at"]), f"{e['by_name']}: {e['summary']}") for e in unseen]
