"""Writes the log of a month that has ended by the real clock, for a server that is then started on it."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

from tests.support.builders import run
from tests.support.world import AS_ACME, AS_OPERATOR, World

INVOICES = {"timezone": "Asia/Kolkata", "currency": "INR", "issuer": "Research computing\nBuilding 7"}
COST_CENTRE = "=1+1 <b>Forschung Süd</b>"


def write(paths, bookings=1):
    """Returns the month. The metered tenant acme booked in it, and it and the prepaid tenant paid used tokens."""
    start = (datetime.now(UTC).replace(day=1) - timedelta(days=45)).replace(day=10)

    async def live():
        w = World(paths, capacity={"cancel_notice": "1h", "cancel_fee_percent": 50}, invoices=INVOICES)
        w.clock.now = start
        await w.open()
        await w.services.tenants.change(AS_OPERATOR, "acme", cost_centre=COST_CENTRE)
        await w.services.tenants.create(AS_OPERATOR, "paid", 100 * 10**9)
        for _ in range(bookings):
            booking = await w.active()
            w.clock.advance(seconds=10)
            await w.services.bookings.cancel(AS_ACME, booking.id)
        for tenant in ("acme", "paid"):
            await w.ship(*(run(tenant, 1_004_000_000, at=w.clock(), model=name) for name in ("m", "other")))

    with ThreadPoolExecutor(1) as thread:  # Playwright keeps an event loop running in the tests' own thread.
        thread.submit(asyncio.run, live()).result()
    return f"{start:%Y-%m}"
