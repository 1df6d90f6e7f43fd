"""Invoices add up to the ledger, in the operator's time zone, and a closed month never changes."""

import asyncio
import os
import random
import shutil
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest

from cluster.common.errors import Refusal
from cluster.common.units import LARGEST_NANOS
from cluster.config.schema import InvoicesConfig
from cluster.control.bookings.records import LIVE_BOOKINGS
from cluster.control.bookings.sale import BookingRequest
from cluster.control.common.accounts import TENANTS, account_nanos
from cluster.control.invoices.checks import invoice_violations
from cluster.control.invoices.records import CENT, InvoiceIssued, issued
from cluster.control.registry import SCHEMA
from cluster.ledger.projection import Projection
from cluster.ledger.reader import Reader
from cluster.ledger.stores import Folder
from cluster.protocol.booking import Seat
from cluster.protocol.callers import OPERATOR, ChangeContext
from tests.support.builders import run
from tests.support.locations import FIXTURES
from tests.support.world import AS_ACME, AS_OPERATOR, MINUTE, World, all_bookings

FEBRUARY = datetime(2030, 2, 1, tzinfo=UTC)
ZONES = ["UTC", "Europe/Berlin", "Asia/Kathmandu", "America/St_Johns", "Pacific/Kiritimati", "Pacific/Pago_Pago"]
FEES = {"cancel_notice": "1h", "cancel_fee_percent": 50}


def move_to(w, timezone):
    w.config = w.ledger.plane.config = w.config.model_copy(update={"invoices": InvoicesConfig(timezone=timezone)})


async def run_until(w, at):
    await w.run(max(0, (at - w.clock()).total_seconds()), step_s=4)


async def lines(w, month, tenant="acme"):
    return [(line.item, line.late, line.nanos) for line in (await w.services.invoices.invoice(month, tenant)).lines]


def violations(w):
    return list(invoice_violations(w.state, w.ledger.plane.db))


def spent(state, tenant):
    return sum(account_nanos(state, tenant, account) for account in ("bookings", "spot", "adjustments"))


async def refusal(call):
    with pytest.raises(Refusal) as refused:
        await call
    return refused.value.code


@pytest.mark.parametrize(
    ("timezone", "month", "end"),
    [
        ("Europe/Berlin", "2030-02", "2030-02-28T23:00"),
        ("Europe/Berlin", "2030-03", "2030-03-31T22:00"),  # Its clocks go forward on this day.
        ("Asia/Kathmandu", "2030-01", "2030-01-31T18:15"),
        ("America/St_Johns", "2030-03", "2030-04-01T02:30"),
        ("America/Havana", "2037-10", "2037-11-01T04:00"),  # This midnight comes twice.
    ],
)
async def test_a_month_ends_at_midnight_in_the_operators_zone(world, timezone, month, end):
    w = await world(invoices={"timezone": timezone})
    end = datetime.fromisoformat(f"{end}Z")
    w.clock.now = end - timedelta(microseconds=1)
    await w.ship(run(nanos=1, at=w.clock()), run(nanos=20, at=end))
    assert await refusal(w.services.invoices.close(AS_OPERATOR, month)) == "month_not_over"
    w.clock.now = end
    assert (await w.services.invoices.close(AS_OPERATOR, month)).end == end
    following = (await w.services.invoices.months())[-1].month
    assert (await lines(w, month), await lines(w, following)) == ([("tokens", False, 1)], [("tokens", False, 20)])


async def test_a_booking_is_divided_at_midnight_and_its_credits_and_fee_go_where_they_fell(world):
    w = await world(capacity=FEES)
    await run_until(w, FEBRUARY - timedelta(minutes=9))
    start = FEBRUARY - timedelta(minutes=4)
    booking = await w.services.bookings.book(AS_OPERATOR, BookingRequest("acme", "m", timedelta(minutes=10), start))
    await run_until(w, FEBRUARY - timedelta(minutes=2))
    w.crash_engines()
    await w.look()
    await run_until(w, FEBRUARY + timedelta(minutes=1))
    draft = await lines(w, "2030-01")
    await w.run(minutes=1)
    await w.services.bookings.cancel(AS_ACME, booking.id)
    down = -(await w.statement(booking)).credited_nanos
    assert await lines(w, "2030-01") == draft == [("booking", False, 4 * MINUTE), ("downtime", False, down)]
    assert await lines(w, "2030-02") == [("booking", False, 2 * MINUTE), ("cancellation_fee", False, 2 * MINUTE)]


async def test_what_comes_after_a_month_is_closed_goes_on_the_next(world):
    w = await world(invoices={"currency": "EUR"})
    await w.profile()
    await w.services.tenants.create(AS_OPERATOR, "paid", 10**9, cost_centre="4711")
    seat = await w.active(rate=60, tenant="paid")  # 0.10 for its ten minutes
    await w.ship(run("paid", nanos=7))
    await run_until(w, FEBRUARY)
    await w.services.invoices.close(AS_OPERATOR, "2030-01")
    january = await w.services.invoices.invoice("2030-01", "paid")
    assert (january.cost_centre, january.currency, january.balance_nanos) == ("4711", "EUR", 899_999_993)

    await w.ship(run("paid", nanos=5), run("paid", nanos=0, tier="seat", booking=seat.id, missed_ms=60_000))
    await w.services.invoices.adjust(AS_OPERATOR, "paid", -3, "Goodwill")
    await w.services.tenants.change(AS_OPERATOR, "paid", cost_centre="4712")
    await w.services.tenants.add_credit(AS_OPERATOR, "paid", 1000)
    move_to(w, "Asia/Tokyo")
    shutil.rmtree(w.paths.projection)
    await w.open()
    assert await w.services.invoices.invoice("2030-01", "paid") == january
    assert await lines(w, "2030-02", "paid") == [
        ("misses", True, -CENT),
        ("tokens", True, 5),
        ("adjustment", False, -3),
    ]
    february = await w.services.invoices.invoice("2030-02", "paid")
    assert (february.start, february.cost_centre, february.lines[-1].text) == (FEBRUARY, "4712", "Goodwill")
    assert (february.credit_added_nanos, february.balance_nanos) == (1000, (await w.usage(tenant="paid")).balance_nanos)


async def test_an_archived_tenant_gets_further_invoices_only_for_what_comes_late(world):
    w = await world()
    await w.services.archive.archive(AS_OPERATOR, "acme")
    w.clock.now = FEBRUARY
    await w.services.invoices.close(AS_OPERATOR, "2030-01")
    assert (await lines(w, "2030-01"), await w.services.invoices.invoices("2030-02")) == ([], [])
    await w.ship(run(nanos=5))
    assert await lines(w, "2030-02") == [("tokens", True, 5)]


async def test_the_printed_amounts_add_up_by_a_line_for_rounding(world):
    w = await world()
    await w.ship(*(run(nanos=4_900_000, model=name) for name in "abcd"))
    invoice = await w.services.invoices.invoice("2030-01", "acme")
    assert [(line.kind, line.rounded_nanos) for line in invoice.lines] == [*[("tokens", 0)] * 4, ("rounding", 2 * CENT)]
    assert (invoice.total_nanos, invoice.rounded_nanos, invoice.lines[-1].nanos) == (19_600_000, 2 * CENT, 0)


async def test_a_month_may_come_to_more_than_64_bits(world):
    w = await world()
    for day in range(10):
        await w.ship(run(nanos=LARGEST_NANOS, at=w.clock() + timedelta(days=day)))
    w.clock.now = FEBRUARY
    await w.services.invoices.close(AS_OPERATOR, "2030-01")
    assert (await lines(w, "2030-01"), violations(w)) == ([("tokens", False, 10 * LARGEST_NANOS)], [])


async def test_what_cannot_be_done_is_refused_and_a_retry_does_nothing_twice(world):
    w = await world()
    invoices = w.services.invoices
    await w.services.tenants.create(AS_OPERATOR, "paid", 10)
    w.clock.now = FEBRUARY
    await w.services.tenants.create(AS_OPERATOR, "new", None)
    shown = await invoices.preview_closing(OPERATOR, "2030-01")
    await invoices.adjust(AS_OPERATOR, "acme", 5, "Set-up", "2030-01")
    assert await refusal(invoices.close(AS_OPERATOR, "2030-01", shown.confirmation)) == "confirmation_outdated"

    once = ChangeContext(OPERATOR, "key", "request")
    first, again = await asyncio.gather(*(invoices.close(once, "2030-01") for _ in range(2)))
    assert (first, await lines(w, "2030-01"), await lines(w, "2030-02")) == (again, [("adjustment", False, 5)], [])
    position = w.ledger.plane.reader.log.position
    for code, call in [
        ("month_closed", invoices.close(AS_OPERATOR, "2030-01")),
        ("month_closed", invoices.adjust(AS_OPERATOR, "acme", 1, "Late", "2030-01")),
        ("month_not_found", invoices.adjust(AS_OPERATOR, "acme", 1, "Early", "2030-03")),
        ("month_not_found", invoices.close(AS_OPERATOR, "2029-12")),
        ("insufficient_quota", invoices.adjust(AS_OPERATOR, "paid", 11, "More than it has")),
        ("tenant_not_found", invoices.adjust(AS_OPERATOR, "nobody", 1, "Who")),
        ("invoice_not_found", invoices.invoice("2030-01", "new")),
    ]:
        assert await refusal(call) == code
    assert w.ledger.plane.reader.log.position == position


@pytest.mark.parametrize("fixture", sorted(folder.name for folder in FIXTURES.glob("ledger-*")))
async def test_every_month_of_an_earlier_log_can_be_invoiced(paths, fixture):
    shutil.copytree(FIXTURES / fixture, paths.ledger, dirs_exist_ok=True)
    w = World(paths, invoices={"timezone": "Asia/Kolkata"})
    w.clock.now = Reader(Folder(paths.ledger), Projection(SCHEMA)).state.status.changed_at + timedelta(days=100)
    await w.open()
    w.clock.advance(days=32)
    await w.services.invoices.close(AS_OPERATOR, (await w.services.invoices.months())[-2].month)
    for tenant in w.state[TENANTS]:
        assert sum(invoice.total_nanos for invoice in issued(w.ledger.plane.db, tenant)) == spent(w.state, tenant)
    assert violations(w) == []


async def test_the_tokens_of_batches_have_a_line_of_their_own_unless_they_were_free(world):
    w = await world()
    await w.ship(run(nanos=100), run(nanos=50, tier="batch"), run(nanos=0, tier="batch"))
    w.clock.now = FEBRUARY
    await w.services.invoices.close(AS_OPERATOR, "2030-01")
    listed = (await w.services.invoices.invoice("2030-01", "acme")).lines
    assert [(line.text, line.requests, line.nanos) for line in listed] == [
        ("Tokens of m in batches", 1, 50),
        ("Tokens of m", 1, 100),
    ]
    assert violations(w) == []


def test_a_log_keeps_its_invoices_as_they_were_issued():
    reader = Reader(Folder(FIXTURES / "ledger-format-1-invoices"), Projection(SCHEMA))
    (invoice,) = issued(reader.projection.db, "acme")
    assert (invoice.month, invoice.timezone, invoice.cost_centre) == ("2030-01", "Europe/Berlin", "4711")
    assert [(line.text, line.nanos, line.rounded_nanos) for line in invoice.lines] == [
        ("Tokens of m", 1_234_567_890, 1_230_000_000),
        ("Goodwill", -502_000_000, -500_000_000),
    ]


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"total_nanos": 101}, "the lines of the invoice of acme for 2030-01 do not add up"),
        ({"rounded_nanos": CENT}, "the lines of the invoice of acme for 2030-01 do not add up"),
        ({"line": {"nanos": 130}, "total_nanos": 130}, "acme was invoiced 0.00000003 too much for m"),
        ({"line": {"item": "adjustment"}}, "the invoices of acme do not add up to its account `adjustments`"),
    ],
)
async def test_verify_finds_an_invoice_that_differs_from_the_ledger(world, paths, slotbook, changes, said):
    w = await world()
    await w.ship(run(nanos=100))
    assert "whole" in slotbook("ledger", "verify", "--state-dir", paths.state)
    draft = (await w.services.invoices.invoice("2030-01", "acme")).model_dump(exclude={"closed_at"})
    wrong = draft | changes | {"lines": [draft["lines"][0] | changes.get("line", {})]}
    wrong.pop("line", None)
    await w.ledger.plane.commit("someone", lambda state, now: [InvoiceIssued(invoice=wrong)])
    assert said in slotbook("ledger", "verify", "--state-dir", paths.state, ok=False)


class Months:
    """Does random things around the ends of months, and keeps its own account of what it did."""

    def __init__(self, w, seed):
        self.w, self.random, self.invoices = w, random.Random(seed), w.services.invoices
        self.closed, self.runs, self.adjusted, self.added = {}, [], Counter(), Counter(paid=10**10)

    async def book(self):
        tenant, pick = self.random.choice(["acme", "paid"]), self.random.choice
        start = pick([None, self.w.clock() + timedelta(seconds=self.random.uniform(15, 300))])
        length = timedelta(seconds=self.random.uniform(30, 600))
        request = BookingRequest(tenant, "m", length, start, pick([None, Seat(60), Seat(37.3, 2)]))
        await self.w.services.bookings.book(AS_OPERATOR, request)

    async def cancel_or_extend(self):
        for booking in list(self.w.state[LIVE_BOOKINGS].values())[:1]:
            if booking.tenant == "acme":
                await self.w.services.bookings.cancel(AS_ACME, booking.id)
            else:
                await self.w.services.bookings.extend(AS_OPERATOR, booking.id, timedelta(seconds=77))

    async def use_tokens(self):
        at = max(self.w.clock() - timedelta(minutes=self.random.choice([0, 0, 3, 20, 50_000])), FEBRUARY - timedelta(9))
        used = run(
            self.random.choice(["acme", "paid"]), self.random.randrange(CENT), at=at, model=self.random.choice("xy")
        )
        await self.w.ship(used)
        self.runs.append((used, set(self.closed)))

    async def miss(self):
        if seats := [booking for booking in all_bookings(self.w.ledger.plane.reader) if booking.seat]:
            seat, missed_ms = self.random.choice(seats), self.random.randrange(1, 40_000)
            await self.w.ship(run(seat.tenant, 0, tier="seat", booking=seat.id, missed_ms=missed_ms))

    async def adjust_and_add_credit(self):
        tenant, nanos = self.random.choice(["acme", "paid"]), self.random.randrange(-3 * CENT, 3 * CENT)
        month = self.random.choice(await self.invoices.months()).month
        await self.invoices.adjust(AS_OPERATOR, tenant, nanos, "A reason", month)
        self.adjusted[tenant, month] += nanos
        await self.w.services.tenants.add_credit(AS_OPERATOR, "paid", 12345)
        self.added["paid"] += 12345

    async def crash(self):
        if self.random.random() < 0.7:
            return self.w.crash_engines()
        self.w.ledger.plane.db.close()
        if self.random.random() < 0.5:
            shutil.rmtree(self.w.paths.projection)
        self.w.clock.advance(seconds=self.random.choice([0, 90]))
        self.invoices = (await self.w.open()).services.invoices
        return None

    async def change_settings(self):
        move_to(self.w, self.random.choice(ZONES))
        await self.w.services.tenants.change(AS_OPERATOR, "acme", cost_centre=str(self.random.random()))

    async def close_while_usage_comes(self):
        await asyncio.gather(self.close(), self.miss())

    async def close(self):
        for last in (await self.invoices.months())[-2:-1]:
            await self.invoices.close(AS_OPERATOR, last.month)
            for month in (await self.invoices.months())[:-1]:
                self.closed.setdefault(month.month, await self.invoices.invoices(month.month))

    async def cross_a_midnight(self):
        await run_until(self.w, (await self.invoices.months())[-1].end - timedelta(minutes=4))
        steps = [self.book, self.use_tokens] * 2 + [self.cancel_or_extend, self.miss, self.adjust_and_add_credit]
        for _ in range(20):
            with suppress(Refusal):
                await self.random.choice([*steps, self.crash, self.close_while_usage_comes])()
            await self.w.run(self.random.uniform(0, 50), step_s=4)
        assert violations(self.w) == []
        await self.change_settings()

    def expected_tokens(self, months):
        """A run belongs to the month of its time, or to the first month that was open when it was shipped."""
        expected = Counter()
        for used, closed in self.runs:
            month = next(month for month in months if used.at < month.end and month.month not in closed)
            expected[used.tenant, month.month, used.model, used.at < month.start] += used.nanos
        return expected


@pytest.mark.parametrize("seed", range(int(os.environ.get("SLOTBOOK_TEST_EXAMPLES", 6))))
async def test_whatever_happens_the_invoices_come_to_exactly_the_ledger(world, seed):
    w = await world(capacity=FEES, invoices={"timezone": ZONES[seed % len(ZONES)]})
    w.load_s = 2
    await w.profile()
    await w.services.tenants.create(AS_OPERATOR, "paid", 10**10)
    story = Months(w, seed)
    for _ in range(3):
        await story.cross_a_midnight()
    await w.run(days=65, step_s=4)
    await story.close()

    months = (await story.invoices.months())[:-1]
    assert {month.month: await story.invoices.invoices(month.month) for month in months} == story.closed
    assert all(earlier.end == later.start for earlier, later in pairwise(months))
    assert all(f"{month.end.astimezone(ZoneInfo(month.timezone)):%d %T}" == "01 00:00:00" for month in months)
    tokens, adjusted, booked, balances = Counter(), Counter(), Counter(), Counter()
    for invoice in (invoice for invoices in story.closed.values() for invoice in invoices):
        assert sum(line.nanos for line in invoice.lines) == invoice.total_nanos
        assert sum(line.rounded_nanos for line in invoice.lines) == invoice.rounded_nanos
        assert (invoice.rounded_nanos % CENT, abs(invoice.rounded_nanos - invoice.total_nanos) <= CENT / 2) == (0, True)
        balances[invoice.tenant] += invoice.credit_added_nanos - invoice.total_nanos
        assert invoice.balance_nanos == (balances[invoice.tenant] if invoice.prepaid else None)
        for line in invoice.lines:
            if line.kind == "tokens":
                tokens[invoice.tenant, invoice.month, line.subject, line.late] += line.nanos
            elif line.kind == "adjustment":
                adjusted[invoice.tenant, invoice.month] += line.nanos
            elif line.kind != "rounding":
                booked[line.subject] += line.nanos
                assert line.late or (line.nanos <= 0 if line.kind == "credit" else line.nanos >= 0)
    assert (tokens, adjusted) == (story.expected_tokens(months), story.adjusted)
    assert booked == Counter({booking.id: booking.settled_nanos for booking in all_bookings(w.ledger.plane.reader)})
    for tenant in ("acme", "paid"):
        assert balances[tenant] == story.added[tenant] - spent(w.state, tenant)
        assert balances[tenant] == account_nanos(w.state, tenant, "available")
    assert (violations(w), w.ledger.plane.db.execute("SELECT * FROM uninvoiced").fetchall()) == ([], [])
