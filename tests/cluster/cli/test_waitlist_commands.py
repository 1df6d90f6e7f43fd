"""A tenant waits for room with the commands, on a real gateway and ledger, and reads of it in its calendar feed."""

import json

import icalendar

from tests.support.builders import gpu, model
from tests.support.standalone import Standalone
from tests.support.waiting import until


def test_a_refused_booking_waits_and_is_booked_when_another_is_cancelled(paths, slotbook, monkeypatch):
    with Standalone(paths, [gpu("a")], models=[model("m")], prices={"gpu_hour": "3.60"}) as server:
        tenant, rival = server.tenant(credit="100"), server.tenant()
        body = {"model": "m", "duration": "30d", "tenant": rival.name}
        taken = server.api.post("/api/v1/bookings", json=body).raise_for_status().json()["id"]
        feed = server.api.post(f"/api/v1/tenants/{tenant.name}/feed").json()["url"]
        for name, value in server.env(tenant.key).items():
            monkeypatch.setenv(name, value)

        def events():
            found = icalendar.Calendar.from_ical(server.api.get(feed).content).walk("VEVENT")
            return {str(event["uid"]): str(event["status"]) for event in found}

        book = ("book", "m", "--start", "in 2 days", "--duration", "1h")
        assert "add --waitlist" in slotbook(*book, ok=False)
        assert "at least 3.60" in slotbook(*book, "--waitlist", "--max-price", "3", ok=False)
        assert "is not an amount" in slotbook(*book, "--waitlist", "--max-price", "$3", ok=False)
        assert "after its deadline" in slotbook(*book, "--deadline", "in 1 day", ok=False)
        assert "At most 3.60" in slotbook(*book, "--waitlist", "--dry-run")
        assert "as soon as there is room" in slotbook(*book, "--waitlist")
        slotbook("book", "--gpus", 1, "--duration", "2h", "--deadline", "in 3 days", "--notice", "1h")
        bare, entry = json.loads(slotbook("waitlist", "--json"))["data"]
        assert "bare x 1  withdrawn" in slotbook("withdraw", bare["id"])
        before = events()

        server.api.delete(f"/api/v1/bookings/{taken}").raise_for_status()
        booking = until(lambda: server.api.get(f"/api/v1/waitlist/{entry['id']}").json()["booking"])
        assert booking in slotbook("waitlist") and booking in slotbook("bookings")
        assert (before, events()) == ({f"{booking}@slotbook": "TENTATIVE"}, {f"{booking}@slotbook": "CONFIRMED"})
        assert "booked already" in slotbook("withdraw", entry["id"], ok=False)
