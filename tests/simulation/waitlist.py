"""Tenants put bookings on the waitlist and withdraw them. The log must then show that each was booked by the rules."""

from collections import Counter
from contextlib import suppress
from datetime import timedelta

from cluster.common.errors import Refusal
from cluster.control.registry import SCHEMA
from cluster.control.waitlist.decisions import WaitlistRequest
from cluster.control.waitlist.records import WAITING, all_entries
from cluster.ledger.log import Log
from loadtest.chaos.waitlist import broken_promises
from tests.simulation.loop import require


class Waitlist:
    def __init__(self, deployment):
        self._d, self._rng, self._joined = deployment, deployment.rng, []

    async def join(self, request):
        deadline = request.start + request.duration + timedelta(seconds=self._rng.choice([0, 0, 5]))
        with suppress(Refusal):
            entry = await self._d.change("waitlist.join", WaitlistRequest(request, deadline))
            self._joined.append(entry.id)
            if entry.booking:
                self._d.audit.note_booking(entry.booking)
            elif self._rng.random() < 0.2:
                await self._d.change("waitlist.withdraw", entry.id)

    def unresolved(self):
        return [f"hanging: the entry {name} neither lapses nor is booked" for name in self._d.audit.state[WAITING]]

    def check(self):
        """Returns how many entries ended in each way."""
        records, entries = Log(self._d.store, SCHEMA).replay(), all_entries(self._d.audit.state)
        events = (event for record in records for change in record.changes for event in change.events)
        require(not (broken := list(broken_promises(events))), f"wrongly booked: {broken}")
        require({entry.id for entry in entries} >= set(self._joined), "lost: an entry that was acknowledged")
        return Counter("booked at once" if entry.ended_at == entry.made_at else entry.state for entry in entries)
