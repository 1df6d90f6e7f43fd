"""This benchmark measures what a full waitlist costs the ledger on a large calendar, in this process and without Ray.

Run it with `python -m loadtest.waitlist`. It counts this thread's CPU time, so no write is timed.
"""

import asyncio
import random
import time
from contextlib import suppress
from datetime import timedelta
from statistics import median

from cluster.common.errors import Conflict
from cluster.control.bookings.records import LIVE_BOOKINGS
from cluster.control.waitlist.decisions import MOST_IN_ALL, WaitlistRequest
from cluster.control.waitlist.records import WAITING
from cluster.control.waitlist.seller import WaitlistSeller
from cluster.protocol.callers import OPERATOR, ChangeContext
from loadtest.decisions import large_calendar, random_request

_CANCELLATIONS = 20
_IDLE_TICKS = 200


async def costs(device_count: int, booking_count: int) -> str:
    chance, origin = random.Random(1), ChangeContext(OPERATOR)
    async with large_calendar(device_count, booking_count, 0.97, chance) as ledger:
        services, state, seller = ledger.plane.services, ledger.plane.state, ledger.plane.waitlist
        while len(state[WAITING]) < MOST_IN_ALL:
            request = random_request(chance)
            deadline = request.start and request.start + request.duration + timedelta(hours=chance.choice([0, 12]))
            with suppress(Conflict):
                await services.waitlist.join(origin, WaitlistRequest(request, deadline))
        await seller.catch_up()
        began_s = time.thread_time()
        await WaitlistSeller(ledger.plane).catch_up()  # A new one has tried nothing, as after a restart.
        every_s, began_s = time.thread_time() - began_s, time.thread_time()
        for _ in range(_IDLE_TICKS):
            await seller.catch_up()
        idle_ms, steps_ms = 1000 * (time.thread_time() - began_s) / _IDLE_TICKS, []
        for booking in chance.sample(sorted(state[LIVE_BOOKINGS]), _CANCELLATIONS):
            await services.bookings.cancel(origin, booking)
            has_work = True
            while has_work:
                began_s, has_work = time.thread_time(), await seller.step()
                steps_ms.append(1000 * (time.thread_time() - began_s))
    return (
        f"{device_count} devices, {booking_count} bookings, {MOST_IN_ALL} entries: an idle tick {idle_ms:.2f} ms; "
        f"a cancellation {sum(steps_ms) / _CANCELLATIONS:.0f} ms, "
        f"in decisions of median {median(steps_ms):.1f} ms and most {max(steps_ms):.0f} ms; "
        f"trying every entry {every_s:.1f} s"
    )


async def main() -> None:
    for size in ((26, 10_000), (256, 100_000)):
        print(await costs(*size), flush=True)


if __name__ == "__main__":
    asyncio.run(main())
