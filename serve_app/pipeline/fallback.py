"""Chooses the model that a run goes on with when its own is down, full or too short for the prompt.

A model that has refused the run is never asked again, so the run cannot go round in a circle. One that the run left
only because another had room may get it back, since that other may turn out to fail.
"""

import asyncio
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, field

from cluster.common.errors import Busy, Moved, Refusal, ReplicaFailed
from cluster.protocol.snapshot import Route
from serve_app.metrics.request_metrics import FallbackReason
from serve_app.pipeline.context import RunContext
from serve_app.routing.router import SlotLease
from serve_app.scheduler.request import ScheduledRequest

PATIENCE_S = 2.0
"""A request waits this long for its own model, which is enough for its wait to start another engine."""
_LOOK_EVERY_S = 0.25
_TOO_SHORT = "context_length_exceeded"
_DOWN = ("model_unavailable", "device_booked", "resume_timeout", "node_unreachable")
_NO_REPLICA = ("loading", "restarting", "unavailable")


@dataclass
class Fallbacks:
    """The models that one run may still go to, in the operator's order."""

    _run: RunContext
    _asked: Route
    """The route of the model that the client asked for."""
    _refusals: dict[str, Refusal] = field(default_factory=dict)
    _too_short: int = 0
    """The prompt has not fitted into a context of this size."""
    _moves: int = 0

    async def withdraw_for_room(self, lease: SlotLease) -> None:
        """Takes a waiting request out of its queue once another model has room. Each move doubles the next wait."""
        is_down = lease.request.reason == "restarting" and not self._moves
        await asyncio.sleep(0 if is_down else PATIENCE_S * 2**self._moves)
        while not self.has_room_for(lease.request):
            await asyncio.sleep(_LOOK_EVERY_S)
        lease.withdraw()

    def has_room_for(self, request: ScheduledRequest) -> bool:
        """Tells whether the request may leave its model, and another could start it now."""
        return self._may_leave(request) and any(self._with_room(request))

    def after(self, refusal: Refusal, request: ScheduledRequest) -> Route:
        """Returns the route to go on with. If there is none, it raises what the client is to be told."""
        run, reason = self._run, _reason_for(refusal, request)
        if not run.handler.reply.can_begin_again:
            raise refusal
        if run.route.model == self._asked.model and not (reason and self._may_leave(request, reason)):
            raise refusal
        if is_moved := isinstance(refusal, Moved):
            self._moves += 1
            route = next(self._with_room(request), run.route)
        else:
            self._refusals[run.route.model] = copy(refusal)  # Its traceback would hold the prompt.
            if reason == "context":
                known = 0 if run.route.is_context_assumed else run.route.context
                self._too_short = max(self._too_short, refusal.details.get("max_model_len", known))
            if not (others := list(self._others())):
                raise self._final_refusal()
            route = others[0]
        run.fallback_reason = None if route.model == self._asked.model else run.fallback_reason or reason
        if route is not run.route:
            run.fell_back_from.append((run.route.model, reason if reason and is_moved else refusal.code))
            if reason:
                run.gateway.metrics.fallbacks[run.route.model, reason] += 1
        return route

    def name_for(self, route: Route) -> str:
        """Returns the name for the answer, which is the client's own word for the model that it asked for."""
        return self._run.handler.model if route.model == self._asked.model else route.model

    def _may_leave(self, request: ScheduledRequest, reason: FallbackReason | None = None) -> bool:
        """A request that a booking covers is free, and its tenant has not agreed to pay for another model instead."""
        is_spot = request.pays_per_token and not request.booking
        return self._run.handler.reply.can_begin_again and (is_spot or reason == "context")

    def _others(self) -> Iterator[Route]:
        run, routes = self._run, self._run.gateway.router.routes
        caller = run.gateway.dispatcher.latest(run.caller)
        for model in (self._asked.model, *self._asked.fallbacks):
            is_open = model != run.route.model and model not in self._refusals and caller.may_use(model)
            if is_open and (route := routes.get(model)) and not route.removed and self._may_hold_prompt(route):
                yield route

    def _with_room(self, request: ScheduledRequest) -> Iterator[Route]:
        anew = request.fresh_copy(avoid=frozenset(), weights_id=None, pays_per_token=True)
        return (route for route in self._others() if self._run.gateway.router.has_room(route.model, anew))

    def _may_hold_prompt(self, route: Route) -> bool:
        return route.context > self._too_short or route.is_context_assumed

    def _final_refusal(self) -> Refusal:
        """The client gets its own model's refusal, so that it retries or shortens its prompt as that model needs."""
        own = self._refusals.pop(self._asked.model, None) or self._refusals.pop(self._run.route.model)
        tried = ", ".join(f"{model} ({refusal.code})" for model, refusal in self._refusals.items())
        own.message += f" These fallbacks failed too: {tried}." if tried else ""
        return own


def _reason_for(refusal: Refusal, request: ScheduledRequest) -> FallbackReason | None:
    """Returns None for a refusal that is the request's own fault, or the gateway's."""
    if refusal.code == _TOO_SHORT:
        return "context"
    if isinstance(refusal, Busy | Moved):
        return "down" if request.reason in _NO_REPLICA and not request.replica else "full"
    is_down = refusal.code in _DOWN or (isinstance(refusal, ReplicaFailed) and refusal.code != "request_suspected")
    return "down" if is_down else None
