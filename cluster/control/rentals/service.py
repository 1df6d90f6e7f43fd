"""The operator sees what is rented and why, and can end a rental."""

from collections.abc import Iterator
from datetime import datetime
from functools import partial
from typing import Literal

from pydantic import BaseModel, Field

from cluster.booking.calendar import Calendar
from cluster.common.errors import Conflict, NotFound
from cluster.common.metrics import MetricSample
from cluster.common.units import to_nanos
from cluster.control.common.service import Service
from cluster.control.hosts.records import HOSTS
from cluster.control.rentals.caps import Caps
from cluster.control.rentals.decisions import begin_ending, end_at_once
from cluster.control.rentals.records import ENDED_RENTALS, RENTALS, Rental, all_rentals
from cluster.ledger.state import Events, LedgerState
from cluster.protocol.callers import ChangeContext

RentalState = Literal["starting", "joined", "draining", "stopping", "ended"]
_LIVE_STATES: tuple[RentalState, ...] = ("starting", "joined", "draining", "stopping")


class RentalView(BaseModel):
    name: str = Field(description="That of its host")
    state: RentalState
    flavor: str
    why: str
    begun_at: datetime
    joined_at: datetime | None
    timeout_at: datetime
    ended_at: datetime | None
    end_reason: str | None
    hour_nanos: int
    cost_nanos: int = Field(description="So far")


class UnmetNeed(BaseModel):
    need: str
    refusal: str = Field(description="Why nothing is rented for it")


class RentalsView(BaseModel):
    data: list[RentalView] = Field(description="The live ones, and then the newest that have ended")
    has_more: bool
    unmet: list[UnmetNeed]
    max_machines: int | None = Field(description="Null while renting is off, as are the next two")
    max_spend_nanos: int | None
    committed_nanos: int | None = Field(description="What counts against that: each live rental up to its timeout")


class RentalService(Service):
    async def all(self, limit: int) -> RentalsView:
        rent, now = self.context.config.rent, self.context.clock()
        rentals = sorted(all_rentals(self.state), key=lambda rental: rental.ended is not None)
        return RentalsView(
            data=[self._view(rental) for rental in rentals[:limit]],
            has_more=len(rentals) > limit,
            unmet=[UnmetNeed(need=need, refusal=why) for need, why in self.context.cluster.rent.unmet.items()],
            max_machines=rent.max_machines if rent else None,
            max_spend_nanos=to_nanos(rent.max_spend) if rent else None,
            committed_nanos=Caps(self.state, rent, now).committed_nanos if rent else None,
        )

    async def end(self, origin: ChangeContext, name: str) -> RentalView:
        await self.context.change(origin, name, partial(self._end, name))
        return self._view(_find(self.state, name))

    def metrics(self) -> Iterator[MetricSample]:
        rent, now = self.context.config.rent, self.context.clock()
        states = list(map(self._state_of, self.state[RENTALS].values()))
        yield from (MetricSample("rentals", (state,), states.count(state)) for state in _LIVE_STATES)
        yield MetricSample("rent_per_hour", (), sum(r.terms.hour_nanos for r in self.state[RENTALS].values()) / 1e9)
        yield MetricSample("rent_committed", (), Caps(self.state, rent, now).committed_nanos / 1e9 if rent else 0)
        yield MetricSample("rent_max_spend", (), float(rent.max_spend) if rent else 0)

    def _end(self, name: str, state: LedgerState, now: datetime) -> Events:
        if (rental := _find(state, name)).ended:
            return
        if name in self.context.cluster.rent.adrift:  # The operator has stopped it, which Slotbook cannot check.
            yield from end_at_once(state, name, "the operator ended it")
            yield rental.paid(rental.terms.timeout_at)
        elif bookings := state[Calendar].bookings_on(rental.devices):
            raise Conflict(
                "rental_booked",
                f"Booking {bookings[0].id} is on {name}. Move it with `slotbook drain {name}`, or cancel it.",
            )
        else:
            yield from begin_ending(state, name, "the operator ended it", rental.terms.need_key)

    def _state_of(self, rental: Rental) -> RentalState:
        if rental.host not in self.state[HOSTS]:
            return "ended" if rental.ended else "stopping"
        return "draining" if rental.ending else "joined" if rental.joined_at else "starting"

    def _view(self, rental: Rental) -> RentalView:
        terms, stamp = rental.terms, self.state[ENDED_RENTALS].get(rental.host)
        return RentalView(
            name=rental.host,
            state=self._state_of(rental),
            flavor=terms.flavor,
            why=terms.why,
            begun_at=rental.begun_at,
            joined_at=rental.joined_at,
            timeout_at=terms.timeout_at,
            ended_at=stamp.at if stamp else None,
            end_reason=rental.ending.value.reason if rental.ending else None,
            hour_nanos=terms.hour_nanos,
            cost_nanos=rental.so_far(self.context.clock()).nanos,
        )


def _find(state: LedgerState, name: str) -> Rental:
    if rental := state[RENTALS].get(name) or (name in state[ENDED_RENTALS] and state[ENDED_RENTALS][name].value):
        return rental
    raise NotFound("rental_not_found", f"There is no rental {name[:128]!r}. `slotbook rental list` lists them.")
