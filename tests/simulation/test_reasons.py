"""Requests that no replica will serve are told the real reason, and wait no longer than there is hope."""

import asyncio
import inspect
from dataclasses import replace
from datetime import timedelta
from functools import wraps
from unittest import mock

import pytest

from cluster.control.bookings.sale import BookingRequest
from tests.simulation.audit import PREPAID, ledger_time
from tests.simulation.deployment import HEAD
from tests.simulation.fake_actors import Owner
from tests.simulation.loop import later, now_s, pause
from tests.simulation.seed import play
from tests.simulation.setups import Setup
from tests.simulation.tenants import SEAT

ENGINES = Setup("vllm", True, True, False, has_default_settings=True, has_providers=False)
PROVIDER = ENGINES._replace(has_providers=True)
IMPATIENT = ENGINES._replace(has_default_settings=False)
"""Its queue_timeout is 10 s and its load_timeout 20 s, where the defaults are 60 s and 300 s."""
HOUR = timedelta(hours=1)


def played_on(setup):
    """Makes a test of a story, whose further arguments are those of the test's parameters."""

    def decorate(story):
        @wraps(story)
        def test(**parameters):
            play(setup, lambda d, tenants: story(d, tenants, **parameters))

        signature = inspect.signature(story)
        test.__signature__ = signature.replace(parameters=list(signature.parameters.values())[2:])
        return test

    return decorate


async def ask(d, tenants, model="m", *, at=HEAD, tenant="acme", max_tokens=8):
    """Returns the reply, and how many seconds it took."""
    asked_s = now_s()
    reply = await tenants.ask(d.entries[at], tenant, model, max_tokens=max_tokens)
    return reply, now_s() - asked_s


async def assert_told(d, tenants, words, model="m", *, within_s=1, **keywords):
    reply, waited_s = await ask(d, tenants, model, **keywords)
    assert words in (reply.message or "") and waited_s < within_s, (reply, waited_s)


async def maintain(d, *names, duration=HOUR):
    await d.change("maintenance.schedule", names, None, duration, None)
    await pause(3)


def node_of(d, model):
    owners = ((node, owner) for node in d.nodes.values() for owner in node.owners.values())
    return next(node for node, owner in owners if any(e.spec.model.name == model for e in owner.engines.values()))


def other_than(d, node):
    return next(name for name in d.nodes if name != node.name)


@pytest.mark.parametrize("seat", [None, replace(SEAT, overflow="wait")], ids=["a device", "a seat that waits"])
@played_on(ENGINES)
async def test_a_booking_under_maintenance_says_so_at_every_gateway_and_is_served_afterwards(d, tenants, seat):
    booking = await tenants.start_booking(BookingRequest("acme", "m", HOUR, None, seat))
    await maintain(d, *booking.devices, duration=timedelta(seconds=10))
    for node in d.nodes:
        await assert_told(d, tenants, f"{booking.id} is down: its device is under maintenance until 2030", at=node)
    await pause(8)
    assert (await ask(d, tenants))[0].tier == ("seat" if seat else "gpu")


@played_on(ENGINES)
async def test_requests_that_were_waiting_or_are_cut_off_are_told_of_the_maintenance(d, tenants):
    booking = await tenants.start_booking(BookingRequest("acme", "m", HOUR, None, None))
    asks = asyncio.gather(*(ask(d, tenants, max_tokens=800) for _ in range(5)))
    await pause(1)
    await maintain(d, *booking.devices)
    answers = sorted(await asks, key=lambda answer: answer[1])
    assert all("under maintenance" in reply.message for reply, _ in answers), answers
    assert answers[0][1] < 5 < 30 < answers[1][1] <= answers[-1][1] < 40  # The running ones get drain_timeout.


@played_on(ENGINES)
async def test_a_seat_that_overflows_to_spot_is_served_there_during_maintenance(d, tenants):
    booking = await tenants.start_booking(BookingRequest("acme", "m", HOUR, None, replace(SEAT, overflow="spot")))
    await maintain(d, *booking.devices)
    reply, waited_s = await ask(d, tenants)
    assert (reply.tier, waited_s < 10) == ("spot", True)


@played_on(ENGINES)
async def test_a_tenant_with_two_bookings_is_served_by_the_other(d, tenants):
    first = await tenants.start_booking(BookingRequest("acme", "m", HOUR, None, None))
    await tenants.start_booking(BookingRequest("acme", "m", 2 * HOUR, None, None))
    await maintain(d, *first.devices)
    assert [(await ask(d, tenants, at=node))[0].tier for node in d.nodes] == ["gpu"] * 3


async def put_under_maintenance(d):
    await d.change("maintenance.schedule", tuple(d.nodes), None, HOUR, None)


async def drain(d):
    for node in d.nodes:
        await d.change("nodes.drain", node)


async def quarantine(d):
    for owner in (owner for node in d.nodes.values() for owner in node.owners.values()):
        owner.is_quarantined = True


_EACH_WAY_TO_LOSE_DEVICES = pytest.mark.parametrize(
    ("take_all_devices", "words"),
    [(put_under_maintenance, "under maintenance"), (drain, "drained"), (quarantine, "out of service")],
)


@_EACH_WAY_TO_LOSE_DEVICES
@played_on(ENGINES)
async def test_a_booking_that_cannot_start_is_not_waited_for(d, tenants, take_all_devices, words):
    booking = await d.change(
        "bookings.book", BookingRequest("acme", "other", HOUR, ledger_time() + timedelta(seconds=60), None)
    )
    await take_all_devices(d)
    await pause(60)
    reply, waited_s = await ask(d, tenants, "other")
    assert f"{booking.id} cannot start" in reply.message and words in reply.message and waited_s < 5, reply


@_EACH_WAY_TO_LOSE_DEVICES
@played_on(ENGINES)
async def test_a_spot_replica_for_which_there_is_no_device_is_not_waited_for(d, tenants, take_all_devices, words):
    await take_all_devices(d)
    await pause(5)
    await assert_told(d, tenants, words)
    await assert_told(d, tenants, words, "other", within_s=3)


@played_on(ENGINES)
async def test_a_booking_on_a_lost_device_is_not_called_loading_while_the_ledger_cannot_move_it(d, tenants):
    await tenants.start_booking(BookingRequest("acme", "m", HOUR, None, None))
    d.store.is_full = True
    await quarantine(d)
    await pause(5)
    await assert_told(d, tenants, "is down: its device is out of service", within_s=62)


@played_on(ENGINES)
async def test_a_request_outlasts_the_loss_of_its_bookings_node(d, tenants):
    await maintain(d, HEAD, duration=timedelta(seconds=20))
    await tenants.start_booking(BookingRequest("acme", "other", HOUR, None, None))
    d.kill_node(lost := node_of(d, "other"))
    # A stream's headers would go out before it has a tier.
    asking = asyncio.create_task(tenants.ask(d.entries[HEAD], "acme", "other", max_tokens=8, may_stream=False))
    await pause(30)
    lost.is_listed = False
    assert (await asking)[:3] == ("completed", "gpu", "unavailable")


@played_on(ENGINES)
async def test_a_replica_whose_gateway_does_not_answer_is_not_called_loading(d, tenants):
    d.kill_gateway(silent := d.entries[node_of(d, "m").name])
    await assert_told(d, tenants, "node that serves", at=other_than(d, silent), within_s=63)


@played_on(PROVIDER)
async def test_a_provider_is_not_blamed_when_its_gateway_does_not_answer(d, tenants):
    d.kill_gateway(d.entries[HEAD])
    await assert_told(d, tenants, "The node that serves the providers of m does not answer", at="one")


async def replace_gateway(d, entry):
    """Returns once the new one is ready, which is when a load balancer would send it requests."""
    d.kill_gateway(entry)
    d.start_gateway(entry)
    for _ in range(30_000):
        if entry.gateway.is_ready:
            return
        await pause(0.001)
    pytest.fail("It is never ready.")


@pytest.mark.parametrize("silent", [HEAD, "two"], ids=["the head's gateway starts last", "another node is silent"])
@played_on(PROVIDER)
async def test_a_gateway_that_is_ready_reaches_providers(d, tenants, silent):
    d.entries[silent].process.is_paused = True
    d.ledger_process.kill()
    d.start_ledger()
    later(5, d.entries[HEAD].process.resume)
    await replace_gateway(d, d.entries["one"])
    assert (await ask(d, tenants, at="one"))[0].ending == "completed"


@played_on(ENGINES)
async def test_a_gateway_becomes_ready_although_the_head_has_none(d, tenants):
    d.kill_gateway(d.entries[HEAD])
    d.ledger_process.kill()
    d.start_ledger()
    await replace_gateway(d, d.entries["one"])


@played_on(PROVIDER)
async def test_a_seat_whose_provider_is_down_says_so(d, tenants):
    await tenants.start_booking(BookingRequest("acme", "m", HOUR, None, replace(SEAT, overflow="wait")))
    d.replicas.outages[d.config.models[0].providers[0].url] += 1
    await assert_told(d, tenants, "is down: its provider does not answer", within_s=4)


@played_on(ENGINES)
async def test_a_model_is_not_called_loading_while_no_driver_runs(d, tenants):
    d.drivers[-1].is_paused = True
    await assert_told(d, tenants, "driver does not answer", "other", within_s=62)


@played_on(ENGINES)
async def test_a_model_is_not_called_loading_by_a_gateway_that_is_cut_off_from_the_ledger(d, tenants):
    d.network.cut("one", [HEAD])
    await assert_told(d, tenants, "The ledger is not answering", "other", at="one", within_s=75)


@played_on(ENGINES)
async def test_a_model_that_fails_to_load_says_so_to_those_that_waited_and_to_later_ones(d, tenants):
    def fail(owner, engine_id, state):
        owner._enter(engine_id, "failed", error="It exited.")

    with mock.patch.object(Owner, "_load", fail):
        await assert_told(d, tenants, "The engine for other failed", "other", within_s=10)
        await assert_told(d, tenants, "The engine for other failed", "other")


@played_on(IMPATIENT)
async def test_a_request_that_came_while_its_model_loaded_and_then_found_no_slot_is_told_that(d, tenants):
    answers = await asyncio.gather(*(ask(d, tenants, "other", at="one", max_tokens=400) for _ in range(3)))
    assert node_of(d, "other").name == "one"  # A request that moved to another gateway would get a new reason.
    (message,) = filter(None, (reply.message for reply, _ in answers))
    assert "had no room for this request" in message


@played_on(IMPATIENT)
async def test_a_model_that_waits_for_another_to_leave_its_device_says_so(d, tenants):
    await tenants.start_booking(BookingRequest("acme", "other", HOUR, None, None))
    busy = [asyncio.create_task(ask(d, tenants, max_tokens=700)) for _ in range(6)]
    await pause(8)  # By then m has grown onto the last free device.
    await assert_told(d, tenants, "Other models are using every device", "other", tenant=PREPAID, within_s=22)
    await asyncio.gather(*busy)
