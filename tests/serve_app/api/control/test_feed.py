"""These tests read the calendar feed with another library than the one that writes it."""

from dataclasses import replace
from datetime import timedelta

import vobject

from cluster.common.clock import utc_now
from cluster.protocol.booking import Seat
from serve_app.api.control.feeds import as_icalendar
from tests.support.browser import code
from tests.support.builders import NOW, after, booking, gpu, model

FEED = "/api/v1/tenants/search/feed"


def events(text):
    return vobject.readOne(text, validate=True).contents.get("vevent", [])


async def test_a_feed_follows_its_tenants_bookings_until_it_is_replaced_or_revoked(nodes, paths, caplog):
    caplog.set_level("DEBUG", "serve_app")
    caplog.set_level("DEBUG", "cluster")
    async with nodes(model("m", min_replicas=0)) as n:
        key, rival = await n.key("search"), await n.key("vision")
        narrow = await n.key("search", models=["m"])
        url = (await n.call("one", "POST", FEED, key)).json()["url"]
        assert url.startswith(n.urls["one"])
        assert events((await n.http.get(url)).text) == []

        start = (utc_now() + timedelta(days=1)).replace(microsecond=0)
        body = {"model": "m", "duration": "1h", "start": start.isoformat()}
        made = (await n.call("head", "POST", "/api/v1/bookings", key, json=body)).json()["id"]
        (await n.call("head", "POST", "/api/v1/bookings", rival, json=body)).raise_for_status()
        await n.call("head", "POST", f"/api/v1/bookings/{made}/extend", key, json={"duration": "30m"})
        for status in ("CONFIRMED", "CANCELLED"):
            answer = await n.http.get(url.replace(n.urls["one"], n.urls["two"]))
            assert answer.headers["content-type"] == "text/calendar; charset=utf-8"
            (event,) = events(answer.text)
            assert (event.uid.value, event.status.value) == (f"{made}@slotbook", status)
            assert (event.dtstart.value, event.dtend.value) == (start, start + timedelta(minutes=90))
            await n.call("head", "DELETE", f"/api/v1/bookings/{made}", key)

        secret = url.rpartition("/")[2].removesuffix(".ics")
        assert code(await n.call("head", "GET", "/api/v1/bookings", secret)) == (401, "invalid_api_key")
        assert not any(secret.encode() in path.read_bytes() for path in paths.state.rglob("*") if path.is_file())
        assert secret not in "".join(r.getMessage() for r in caplog.records if r.name != "httpx")
        for method in ("POST", "DELETE"):
            assert code(await n.call("head", method, FEED, rival)) == (403, "wrong_tenant")
            assert code(await n.call("head", method, FEED, narrow)) == (403, "wrong_key")

        async def is_served(url):
            has_feed = (await n.call("head", "GET", "/api/v1/tenants/search")).json()["has_feed"]
            return (await n.http.get(url)).status_code, has_feed

        once = {"authorization": f"Bearer {key}", "idempotency-key": "once"}
        second, repeated = [(await n.http.post(n.urls["head"] + FEED, headers=once)).json()["url"] for _ in range(2)]
        assert (await is_served(url), await is_served(second), repeated) == ((404, True), (200, True), None)
        await n.call("head", "DELETE", FEED, key)
        assert await is_served(second) == (404, False)

        third = (await n.call("head", "POST", FEED, key)).json()["url"]
        statuses = [(await n.http.get(third, headers={"host": "[odd"})).status_code for _ in range(60)]
        assert (statuses[0], set(statuses)) == (200, {200, 429})
        (its_key, _) = (await n.call("head", "GET", "/api/v1/keys", key)).json()["data"]
        await n.call("head", "DELETE", f"/api/v1/keys/{its_key['id']}")
        assert await is_served(third) == (404, False)


async def test_text_stays_text_and_an_event_has_the_time_that_its_booking_ran():
    nasty = "größe; a,b \\ \r\nEND:VEVENT\r\nBEGIN:VEVENT\r\nSUMMARY:" + "é" * 90
    live = booking(model("team/big:8b"), gpu("a"), seat=Seat(20.5))
    failed = replace(live, id="bk_2", state="failed", end=after(milliseconds=5), settled_nanos=0, reason=nasty)
    text = await as_icalendar("search", [live, failed], "https://slotbook.example.org/console", NOW)
    assert max(map(len, text.split(b"\r\n"))) <= 75
    assert [(e.summary.value, e.dtend.value, e.status.value) for e in events(text.decode())] == [
        ("team/big:8b: seat of 20.5 tokens/s", after(minutes=30), "CONFIRMED"),
        ("team/big:8b: seat of 20.5 tokens/s (failed)", after(seconds=1), "CONFIRMED"),
    ]
    assert events(text.decode())[1].url.value == "https://slotbook.example.org/console#/bookings/bk_2"
    assert events(text.decode())[1].description.value.endswith(nasty.replace("\r\n", "\n"))
