import asyncio
import base64
import errno
import hmac
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from cluster.common import files
from cluster.common.errors import SlotbookError
from cluster.common.proxies import proxy_for
from cluster.config.schema import WebhookConfig
from cluster.config.secrets import read_secret
from cluster.control.webhooks import outbox, sender, snapshot
from cluster.control.webhooks.notifier import Notifier
from cluster.control.webhooks.outbox import Outbox
from cluster.control.webhooks.snapshot import RiskRotation, WebhookSnapshot
from cluster.protocol.callers import QuotaKey
from cluster.protocol.engines import DeviceStatus
from cluster.protocol.heartbeat import Heartbeat
from tests.support.builders import actual_state, after, gpu, run
from tests.support.host_world import HostWorld
from tests.support.local_http import LocalHttp
from tests.support.world import AS_OPERATOR

KEY = bytes(range(32))
SECRET = "whsec_" + base64.b64encode(KEY).decode()
UNIT = 10**9


def hook(url="http://127.0.0.1:1", **keys):
    return WebhookConfig(**{"url": f"{url}/hidden?token=hidden", "secret_env": "HOOK_SECRET"} | keys)


class Watch:
    """Runs the decisions alone, as if a receiver took every notice."""

    def __init__(self, world, **keys):
        self.world, self.webhook, self.outbox, self.rotation = world, hook(**keys), Outbox(), RiskRotation()
        self.ids, self.data = [], []

    def tick(self, seconds=0, seen=True, view=None):
        world = self.world
        world.clock.advance(seconds=seconds)
        seen = world.ledger.plane.cluster.actual if seen is True else seen
        self.outbox.refresh(
            self.webhook,
            WebhookSnapshot(
                world.state, seen, view or world.ledger.plane.services.bookings.view, self.rotation, world.clock()
            ),
        )
        notices = self.outbox.due(world.clock())
        for notice in notices:
            self.outbox.delivered(notice)
            self.ids.append(notice.id)
            self.data.append(json.loads(notice.body)["data"])
        assert len(set(self.ids)) == len(self.ids)
        return [json.loads(notice.body)["type"] for notice in notices]


class Receiver(LocalHttp):
    def __init__(self):
        self.got, self.status, self.answer = [], 204, {}
        self.release = threading.Event()
        self.release.set()
        super().__init__()

    def handle(self, request):
        self.got.append((request.headers, request.rfile.read(int(request.headers["content-length"]))))
        self.release.wait()
        request.answer(self.status, **self.answer)

    @property
    def ids(self):
        return [headers["webhook-id"] for headers, _ in self.got]


@pytest.fixture
def receivers(monkeypatch):
    monkeypatch.setenv("HOOK_SECRET", SECRET)
    made = []
    yield lambda: made.append(Receiver()) or made[-1]
    for receiver in made:
        receiver.release.set()
        receiver.close()


def notifier_of(world):
    return Notifier(world.paths.state / "webhooks", world.clock)


async def tick(notifier, world, *webhooks, seconds=0, hanging=()):
    world.clock.advance(seconds=seconds)
    notifier.tick(
        webhooks,
        world.state,
        world.ledger.plane.cluster.actual,
        world.ledger.plane.services.bookings.view,
        world.clock(),
    )
    if notifier._saving:
        await notifier._saving
    await asyncio.gather(*(s._sending for s in notifier._senders.values() if s._sending and s.webhook not in hanging))


async def with_poor_tenant(world):
    world = await world()
    await world.services.tenants.create(AS_OPERATOR, "poor", UNIT // 2)
    return world


async def test_a_booking_is_told_once_as_it_starts_and_before_each_of_its_ends(world):
    watch = Watch(world := await world())
    assert watch.tick() == []
    booking = await world.active(minutes=6)
    assert watch.tick(view=lambda _: booking.model_copy(update={"state": "verifying"})) == []
    assert watch.tick() == ["booking.started"]
    assert watch.data == [(await world.view(booking)).model_dump(mode="json")]
    await world.run(59)
    assert watch.tick() == []
    assert (watch.tick(1), watch.tick(1)) == (["booking.ending"], [])
    await world.services.bookings.extend(AS_OPERATOR, booking.id, timedelta(minutes=1))
    assert (watch.tick(), watch.tick(59)) == ([], ["booking.ending"])
    await world.services.bookings.cancel(AS_OPERATOR, booking.id)
    assert watch.tick() == []


async def test_what_happened_between_two_ticks_is_told_but_not_to_a_new_webhook(world):
    world = await world()
    watch, late, choosy = Watch(world), Watch(world), Watch(world, events="balance.low")
    watch.tick(), choosy.tick()
    await world.book(at=60)
    await world.services.bookings.cancel(AS_OPERATOR, (await world.book(at=120)).id)
    brief = await world.active()
    await world.run(1)
    await world.services.bookings.cancel(AS_OPERATOR, brief.id)
    assert (watch.tick(), choosy.tick()) == (["booking.started"], [])
    world.clock.now = after(minutes=76)
    await world.look()
    assert watch.tick() == ["booking.failed"]
    assert watch.data[-1]["reason"] == "It could not start within 15 minutes."
    assert choosy.tick() == []
    choosy.webhook = hook()
    assert late.tick() == late.tick(1) == choosy.tick() == []


async def test_a_risk_is_told_once_it_lasts_and_again_only_after_it_was_clear_for_a_while(world):
    watch = Watch(world := await world("a"))
    await world.book(at=600)
    lost = actual_state([DeviceStatus(gpu("a"), "lost")])
    well = world.ledger.plane.cluster.actual

    def at(seconds, seen):
        world.ledger.plane.cluster.actual = seen
        return watch.tick(seconds)

    assert at(0, lost) == at(9, lost) == at(1, well) == at(1, lost) == []
    assert at(10, lost) == ["booking.at_risk"]
    assert "out of service" in watch.data[0]["at_risk"]
    assert at(1, well) == at(59, well) == at(1, lost) == at(10, lost) == []
    assert at(1, None) == at(100, None) == at(1, lost) == at(10, lost) == []
    assert at(1, well) == at(60, well) == at(1, lost) == []
    assert at(10, lost) == ["booking.at_risk"]


async def test_a_long_calendar_is_gone_through_a_part_at_each_tick(world, monkeypatch):
    monkeypatch.setattr(snapshot, "_VIEWS_PER_TICK", 2)
    watch = Watch(world := await world("a"))
    made = [await world.book(at=600 + 60 * number) for number in range(5)]
    world.ledger.plane.cluster.actual = actual_state([DeviceStatus(gpu("a"), "lost")])
    assert [len(watch.tick(10)) for _ in range(9)] == [0, 0, 0, 2, 2, 1, 0, 0, 0]
    assert [data["id"] for data in watch.data] == [booking.id for booking in made]


async def test_a_quarantine_is_over_only_when_the_device_is_seen_ready(world):
    watch = Watch(await world())

    def at(seconds, state):
        return watch.tick(seconds, actual_state([DeviceStatus(gpu("a"), state, "Its memory is held.")]))

    assert at(0, "restart_required") == ["device.quarantined"]
    assert watch.data == [{"id": "a", "node": "node", "type": "Simulated GPU", "cause": "Its memory is held."}]
    assert at(1, "unreachable") == at(100, "lost") == at(1, "restart_required") == []
    assert at(1, "ready") == at(60, "ready") == []
    assert at(1, "restart_required") == ["device.quarantined"]


async def test_a_balance_is_low_by_what_is_spent_and_not_by_leases(world):
    watch = Watch(world := await world())
    await world.services.tenants.create(AS_OPERATOR, "paid", UNIT)
    answer = await world.ledger.report(Heartbeat(world.gateway, wanted={QuotaKey("balance", "paid"): UNIT}))
    assert sum(answer.granted.values()) > 0
    assert watch.tick() == []
    await world.ship(run("paid", 1), run("acme", 1))
    assert (watch.tick(), watch.tick(100)) == (["balance.low"], [])
    assert [watch.data[0][key] for key in ("name", "available_nanos", "low_balance_nanos")] == ["paid", UNIT - 1, UNIT]
    await world.services.tenants.add_credit(AS_OPERATOR, "paid", 1)
    assert watch.tick() == watch.tick(60) == []
    await world.ship(run("paid", 1))
    assert watch.tick() == ["balance.low"]


async def test_a_delivery_is_signed_and_passes_no_proxy_on_loopback(world, receivers, monkeypatch):
    world, receiver, proxy = await with_poor_tenant(world), receivers(), receivers()
    monkeypatch.setenv("http_proxy", proxy.url)
    monkeypatch.setenv("no_proxy", "inside.test")
    receiver.status, receiver.answer = 200, {"length": 10**12}
    await tick(notifier := notifier_of(world), world, hook(receiver.url))
    [(headers, body)] = receiver.got
    signed = f"{headers['webhook-id']}.{int(world.clock().timestamp())}.".encode() + body
    assert headers["webhook-signature"] == "v1," + base64.b64encode(hmac.digest(KEY, signed, "sha256")).decode()
    assert headers["webhook-timestamp"] == str(int(world.clock().timestamp()))
    assert json.loads(body)["timestamp"] == "2030-01-01T12:00:00Z"
    assert notifier.faults == proxy.got == []
    hosts = ("localhost", "[::1]:80", "inside.test", "outside.test")
    assert [proxy_for(f"http://{host}/") for host in hosts] == [None, None, None, proxy.url]


async def test_retries_back_off_follow_no_redirect_and_end(world, receivers, caplog):
    world, receiver, elsewhere = await with_poor_tenant(world), receivers(), receivers()
    receiver.status, receiver.answer = 307, {"location": elsewhere.url}
    notifier, webhook = notifier_of(world), hook(receiver.url)
    await tick(notifier, world, webhook)
    assert "answered 307" in notifier.faults[0]
    assert "hidden" not in notifier.faults[0] + caplog.text + next(notifier._folder.iterdir()).read_text()
    for count, pause_s in enumerate(outbox._RETRY_DELAYS_S, 1):
        await tick(notifier, world, webhook, seconds=pause_s - 1)
        assert len(receiver.got) == count
        await tick(notifier, world, webhook, seconds=1)
    await tick(notifier, world, webhook, seconds=86_399)
    assert (len(receiver.got), len(set(receiver.ids)), elsewhere.got) == (10, 1, [])
    assert "Given up: 1" in notifier.faults[0]
    await tick(notifier, world, webhook, seconds=1)
    assert notifier.faults == []


@pytest.mark.parametrize(
    ("header", "wait_s"),
    [
        ("90", 90),
        ("{:%a, %d %b %Y %H:%M:%S GMT}", 600),
        ("{:%a %b %d %H:%M:%S %Y}", 600),
        ("9" * 5000, 3600),
        ("Fri, 31 Dec 9999 23:59:59 GMT", 3600),
        *((ignored, 5) for ignored in ("0", "-7", "nan", "-inf", "soon", "Sun, 06 Nov 1994 08:49:37 GMT")),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_a_receiver_is_sent_nothing_for_as_long_as_it_asks_within_bounds(world, receivers, header, wait_s):
    world, receiver = await with_poor_tenant(world), receivers()
    notifier, webhook = notifier_of(world), hook(receiver.url)
    receiver.status, receiver.answer = 429, {"retry_after": header.format(world.clock() + timedelta(minutes=10))}
    await tick(notifier, world, webhook)
    receiver.status = 204
    await notifier.close()
    if wait_s > 5:
        await world.services.tenants.create(AS_OPERATOR, "poorer", 1)

    await tick(notifier := notifier_of(world), world, webhook, seconds=wait_s - 1)
    assert len(receiver.ids) == 1
    await tick(notifier, world, webhook, seconds=1)
    assert receiver.ids.count(receiver.ids[0]) == 2


async def test_a_full_queue_holds_new_notices_back_until_it_has_space(world, receivers, monkeypatch):
    monkeypatch.setattr(outbox, "MAX_WAITING", 1)
    world, receiver = await with_poor_tenant(world), receivers()
    await world.services.tenants.create(AS_OPERATOR, "poorer", 1)
    notifier, webhook, receiver.status = notifier_of(world), hook(receiver.url), 500
    await tick(notifier, world, webhook)
    await tick(notifier, world, webhook)
    receiver.status = 200
    await tick(notifier, world, webhook, seconds=5)
    await tick(notifier, world, webhook)
    assert [json.loads(body)["data"]["name"] for _, body in receiver.got] == ["poor", "poor", "poorer"]
    assert notifier.faults == []


async def test_a_receiver_or_a_name_that_hangs_delays_nobody(world, receivers, monkeypatch):
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
    world, slow, quick = await with_poor_tenant(world), receivers(), receivers()
    slow.release.clear()
    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda *asked: slow.release.wait() and resolve(*asked))
    webhooks = hook(slow.url), hook(f"http://localhost:{slow.port}"), hook(quick.url)
    await tick(notifier := notifier_of(world), world, *webhooks, hanging=webhooks[:2])
    await world.services.tenants.add_credit(AS_OPERATOR, "poor", 1)
    assert len(quick.got) == 1
    await notifier.close()
    assert [each._sending.cancelled() for each in notifier._senders.values()] == [True, True, False]

    monkeypatch.setattr(sender, "_TIMEOUT_S", 0.01)
    await tick(notifier := notifier_of(world), world, *webhooks)
    assert ["did not answer" in fault for fault in notifier.faults] == [True, True]


async def test_a_restart_keeps_what_waits_and_repeats_nothing_that_arrived(world, receivers):
    world, receiver = await with_poor_tenant(world), receivers()
    webhook, receiver.status = hook(receiver.url), 503
    await tick(notifier_of(world), world, webhook)  # It is never closed, as when it is killed.
    receiver.status = 200
    await tick(notifier := notifier_of(world), world, webhook, seconds=5)
    await notifier.close()
    await tick(notifier_of(world), world, webhook, seconds=5)
    assert [body for _, body in receiver.got] == [receiver.got[0][1]] * 2
    assert len(set(receiver.ids)) == 1


@pytest.mark.parametrize("content", [None, b'{"version": 1, "outb', b'{"version": 2, "outboxes": {}}'])
async def test_a_lost_file_brings_repeats_under_the_same_id(world, receivers, content):
    world, receiver = await world(), receivers()
    world.load_s = 0
    await tick(notifier := notifier_of(world), world, webhook := hook(receiver.url))
    await world.active()
    await tick(notifier, world, webhook)
    await notifier.close()
    [file] = notifier._folder.iterdir()
    file.write_bytes(content) if content else file.unlink()
    await tick(notifier := notifier_of(world), world, webhook, seconds=5)
    assert receiver.ids == [receiver.ids[0]] * 2
    kept = list(file.parent.glob("*.damaged"))
    assert [path.read_bytes() for path in kept] == [content] * bool(content)
    assert [fault.partition(" is damaged")[0] for fault in notifier.faults] == list(map(str, kept))


async def test_a_full_disk_stops_no_delivery(world, receivers, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    world, receiver = await with_poor_tenant(world), receivers()
    notifier, webhook = notifier_of(world), hook(receiver.url)
    with monkeypatch.context() as patch:
        patch.setattr(files, "replace", full)
        await tick(notifier, world, webhook)
        assert "The disk is full" in notifier.faults[0]
    await tick(notifier, world, webhook)
    assert (len(receiver.got), notifier.faults) == (1, [])


async def test_the_configuration_may_change_between_ticks(world, receivers, monkeypatch):
    world, receiver = await with_poor_tenant(world), receivers()
    await tick(notifier := notifier_of(world), world)
    assert not notifier._folder.exists()
    await tick(notifier, world, hook(receiver.url, secret_env="UNSET_SECRET"))
    assert "UNSET_SECRET, which is not set" in notifier.faults[0]
    receiver.status = 500
    await tick(notifier, world, hook(receiver.url))
    await tick(notifier, world, seconds=5)
    assert (len(receiver.got), notifier.faults) == (1, [])


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("HOOK_SECRET", "", "HOOK_SECRET, which is not set"),
        ("HOOK_SECRET", "hidden", "at least 24 bytes"),
        ("HOOK_SECRET", "whsec_hiddenAA", "at least 24 bytes"),
        ("HOOK_SECRET", "whsec_hidden" + "é" * 40, "at least 24 bytes"),
        ("whsec_hidden", "", "must name an environment variable"),
        ("hidden+/", "", "must name an environment variable"),
    ],
)
def test_a_bad_secret_is_refused_without_being_shown(monkeypatch, name, value, message):
    monkeypatch.setenv("HOOK_SECRET", value)
    with pytest.raises(SlotbookError, match=message) as refusal:
        read_secret(hook(secret_env=name))
    assert "hidden" not in str(refusal.value)


async def test_an_entry_of_the_waitlist_is_told_once_when_it_is_booked_or_has_lapsed(world):
    w = await world(devices="a")
    watch = Watch(w, events=["waitlist.booked", "waitlist.lapsed"])
    taken, booked, lapsed = await w.book(at=5), await w.wait(at=5), await w.wait(at=5)
    await w.services.waitlist.withdraw(AS_OPERATOR, (await w.wait(at=5)).id)
    assert watch.tick() == []
    await w.services.bookings.cancel(AS_OPERATOR, taken.id)
    await w.look()
    await w.run(minutes=6)
    assert (watch.tick(), watch.tick()) == (["waitlist.booked", "waitlist.lapsed"], [])
    assert [(data["id"], bool(data["booking"])) for data in watch.data] == [(booked.id, True), (lapsed.id, False)]


async def test_a_lost_host_is_told_once_and_a_short_cut_not_at_all(paths):
    watch = Watch(world := await HostWorld(paths).open())
    host = await world.add()
    await host.cut()
    for seconds, told in ((20, []), (20, ["host.lost"]), (100, [])):
        await world.run(seconds)
        assert watch.tick() == told
