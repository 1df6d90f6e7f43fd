"""The money that one gateway may spend without asking the ledger.

The ledger leases each gateway a slice of every balance and budget that its requests draw on. A request reserves its
largest possible cost from those leases, and is charged its real cost when it ends. If a lease is too small, the request
waits here while the next heartbeat asks the ledger for more.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from cluster.common.errors import OutOfFunds, Refusal
from cluster.common.units import format_nanos
from cluster.protocol.callers import QuotaKey

_WAIT_FOR_REFUNDS_S = 2
"""A request that lacks money waits this long for running requests to give back what they hold and do not spend."""
_IDLE_AFTER_S = 60
_IDLE_LEASES_KEPT = 100
"""An idle lease lets its tenant's next request start at once, even while the ledger is away."""


@dataclass
class BalanceHold:
    """Money that is set aside for one request. The same amount is reserved from each of its bounds."""

    bounds: Sequence[QuotaKey]
    """The balance and the budgets that pay for the request."""
    nanos: int
    settled: bool = False


class HoldFuture(Protocol):
    """A waiting request gets its outcome through this part of `asyncio.Future`, which pure code cannot import."""

    def done(self) -> bool: ...
    def set_result(self, hold: BalanceHold, /) -> None: ...
    def set_exception(self, refusal: Refusal, /) -> None: ...


@dataclass(eq=False)
class HoldRequest:
    """A request that waits for a lease to be topped up. It takes `most` nanos if it can, and needs `least`."""

    bounds: Sequence[QuotaKey]
    least: int
    most: int
    since_s: float
    outcome: HoldFuture
    enough: int
    """If it cannot have `most`, it takes more than this only from half of what there is, so that others can run."""
    is_sent: bool = False
    """A heartbeat has asked the ledger for this money, so that heartbeat's reply may decide the request."""
    is_batch: bool = False
    """A batch's request leaves as much as it takes for its tenant's others, and is rather refused and tried later."""

    @property
    def asked(self) -> int:
        return 2 * self.most if self.is_batch else self.most

    def share_of(self, free: int) -> int:
        if self.is_batch:
            return max(self.least, min(self.most, free // 2))
        return self.most if free >= self.most else max(self.least, min(self.enough, free), free // 2)


class LeasePool:
    """Keeps one gateway's leases, and the requests that wait for more of them. All amounts are in nanos."""

    def __init__(self, heartbeat_soon: Callable[[], None]) -> None:
        self.held_elsewhere: Mapping[QuotaKey, int] = {}
        """Other gateways hold this much of the bounds that were last asked for, and may yet give it back."""
        self._heartbeat_soon = heartbeat_soon
        self._free: Counter[QuotaKey] = Counter()
        self._reserved: Counter[QuotaKey] = Counter()
        """Every bound that was used since the last sweep is listed here, if only with 0."""
        self._swept_s = 0.0
        self._waiting: list[HoldRequest] = []

    # These methods serve requests.

    def reserve(self, bounds: Sequence[QuotaKey], nanos: int, spare: int = 0) -> BalanceHold | None:
        """Sets the amount aside from every bound, or returns None if one of their leases would not keep `spare`."""
        for bound in bounds:
            if nanos + spare > self._free[bound]:
                return None
        for bound in bounds:
            self._free[bound] -= nanos
            self._reserved[bound] += nanos
        return BalanceHold(bounds, nanos)

    def enqueue(self, request: HoldRequest) -> None:
        """Keeps a request that `reserve` could not serve, until `top_up` decides it."""
        self._waiting.append(request)
        self._heartbeat_soon()

    def settle(self, hold: BalanceHold, nanos: int) -> int:
        """Ends a hold and returns the charge, which is zero if the hold has already been settled.

        A cost beyond the hold is taken only from what is free, so no bound is ever overdrawn.
        """
        if self._waiting:
            self._heartbeat_soon()
        if hold.settled:
            return 0
        hold.settled = True
        charge = min(nanos, hold.nanos + min(map(self.free, hold.bounds)))
        for bound in hold.bounds:
            self._reserved[bound] -= hold.nanos
            self._free[bound] += hold.nanos - charge
        return charge

    def free(self, bound: QuotaKey) -> int:
        return self._free[bound]

    # These methods serve the heartbeat.

    def unspent(self) -> Counter[QuotaKey]:
        """Returns what is left of each lease, including what running requests hold."""
        return self._free + self._reserved

    def give_back(self, tenants: Collection[str]) -> None:
        """Drops these tenants' free money. The ledger takes it back once a heartbeat no longer lists it."""
        for bound in [bound for bound in self._free if bound.tenant in tenants]:
            del self._free[bound]

    def give_back_idle(self, now_s: float) -> None:
        """Drops the leases that have been idle longest. Each heartbeat would else list every tenant ever served."""
        if now_s - self._swept_s < _IDLE_AFTER_S:
            return
        used = dict.fromkeys([*self._reserved, *(bound for request in self._waiting for bound in request.bounds)])
        idle = [bound for bound in self._free if bound not in used]
        self._free = Counter({bound: self._free[bound] for bound in (*idle[-_IDLE_LEASES_KEPT:], *used)})
        self._reserved, self._swept_s = +self._reserved, now_s

    def give_back_all(self) -> None:
        self._free.clear()

    def wanted(self) -> Counter[QuotaKey]:
        """Returns what the next heartbeat asks for: one amount of each bound, however many requests wait."""
        wanted: Counter[QuotaKey] = Counter()
        for request in self._waiting:
            request.is_sent = True
            wanted.update(dict.fromkeys(request.bounds, request.asked))
        return Counter({bound: max(1, nanos - self.free(bound)) for bound, nanos in wanted.items()})

    def top_up(self, granted: Mapping[QuotaKey, int], now_s: float, failure: Refusal | None = None) -> None:
        """Adds what the ledger granted and decides the waiting requests. `failure` says why it could grant nothing."""
        self._free.update(granted)
        for request in self._waiting:
            if request.is_sent and not request.outcome.done():
                self._decide(request, failure, now_s)
        self._waiting = [request for request in self._waiting if not request.outcome.done()]

    def _decide(self, request: HoldRequest, failure: Refusal | None, now_s: float) -> None:
        """Grants or refuses the request, or leaves it waiting while running requests hold the money that it lacks."""
        tightest = min(request.bounds, key=self.free)
        may_come_back = all(self.free(bound) + self._tied_up(bound) >= request.least for bound in request.bounds)
        free, worth_waiting_for = self.free(tightest), request.asked if request.is_batch else request.enough / 2
        is_short = free < max(request.least, min(worth_waiting_for, self._tied_up(tightest)))
        if is_short and may_come_back and now_s - request.since_s <= _WAIT_FOR_REFUNDS_S and not failure:
            return
        # A lease that could not be topped up says nothing of the balance, so no answer is cut short to fit it.
        nanos = request.most if failure else request.share_of(free)
        if not (is_short and request.is_batch) and (hold := self.reserve(request.bounds, nanos)):
            request.outcome.set_result(hold)
        else:
            request.outcome.set_exception(failure or self._out_of_funds(request.least, tightest, may_come_back))

    def _tied_up(self, bound: QuotaKey) -> int:
        """Returns how much of the bound may yet come back, from running requests and from other gateways."""
        return self._reserved[bound] + self.held_elsewhere.get(bound, 0)

    def _out_of_funds(self, nanos: int, bound: QuotaKey, may_come_back: bool) -> OutOfFunds:
        cause = (
            f"This request could cost up to {format_nanos(nanos)}, and {bound.describe()} has "
            f"{format_nanos(self.free(bound))} left"
        )
        if not may_come_back:
            return OutOfFunds("insufficient_quota", f"{cause}. Lower max_tokens, or ask the operator for more.")
        return OutOfFunds(
            "insufficient_quota",
            f"{cause}, besides {format_nanos(self._tied_up(bound))} that running requests hold. Try again when "
            "they have ended, or give them a max_tokens.",
            headers={"x-should-retry": "true", "retry-after": "1"},
        )
