"""Divides the cluster in two for the planner, so that untrusted hosts never count for tenants who cannot use them.

The nodes and trusted hosts are planned first, for everyone, as if there were no others. The untrusted hosts are then
planned by the same rules, for what that has left wanting and only for the tenants that have opted in. Their target
names no other tenant's booking, and no model that they may not have.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from cluster.config.models import ModelConfig
from cluster.protocol.actual_state import ActualState
from cluster.protocol.agenda import Agenda
from cluster.protocol.host_models import changed, for_host, only_untrusted, without_adapters
from cluster.protocol.reconcile import ReconcileStatus, ServingProblem, TargetState
from cluster.reconcile.batches import GROW_AFTER
from cluster.reconcile.steps import Fetch, Inspect, PrepareForHosts, SetLoras, Start, Step


class Coverage(NamedTuple):
    """What the nodes and trusted hosts do for one model's spot requests."""

    ready: int = 0
    working: int = 0
    """This many engines are ready or on their way."""
    is_short: bool = False
    """They want another engine, and cannot have it."""


class TrustDivision:
    def __init__(self, target: TargetState, actual: ActualState) -> None:
        self._target, self._actual = target, actual
        # The ledger's terms are a moment newer than those that came with the hosts' reports.
        trusted = {name for name, terms in target.hosts.items() if terms.trusted and actual.is_trusted(name)}
        self.hosts = actual.hosts.keys() - trusted
        self.trusted_actual = actual.without(self.hosts)
        self.untrusted_actual = actual.only(self.hosts)
        self._devices = self.untrusted_actual.by_id.keys()

    @property
    def trusted_target(self) -> TargetState:
        target = self._target
        groups = {place: group for place, group in target.bookings_at.items() if place[1][0] not in self._devices}
        return replace(
            target,
            bookings=Agenda.of(groups),
            upcoming=frozenset(place for place in target.upcoming if place[1] not in self._devices),
            to_profile={name: place for name, place in target.to_profile.items() if place not in self.hosts},
        )

    def untrusted_target(self, coverages: Mapping[str, Coverage]) -> TargetState:
        target, actual = self._target, self._actual
        groups = (group for (_, devices), group in target.bookings_at.items() if devices[0] in self._devices)
        bookings = [booking for group in groups for booking in group if booking.tenant in target.opted_in]
        running = {engine.spec.model.name for engine in self.untrusted_actual.engines}
        in_use = running | {booking.model for booking in bookings}
        models, waiting_s, backlog_s = {}, {}, {}
        for name, model in self._wanted_models():
            if not (actual.is_cleared(model) or name in in_use):  # After a restart, the hub has yet to be asked again.
                continue
            own = coverages.get(name, Coverage())
            kept = model.written_min_replicas if self.hosts <= target.rented else model.min_replicas
            least, most = max(0, kept - own.working), max(0, model.max_replicas - own.ready)
            models[name] = changed(without_adapters(model), min_replicas=least * own.is_short, max_replicas=most)
            if name in target.opted_in_waiting_s and own.is_short and model.max_replicas > own.working:
                waiting_s[name] = target.opted_in_waiting_s[name]
            if name in target.opted_in_backlog_s and target.most_batch_engines(model) > own.working:
                is_long = target.opted_in_backlog_s[name] >= GROW_AFTER.total_seconds()
                if is_long or name in running or not own.working:
                    backlog_s[name] = target.opted_in_backlog_s[name]
        return replace(
            target,
            models=models,
            bookings=tuple(bookings),
            upcoming=frozenset(place for place in target.upcoming if place[1] in self._devices),
            to_profile={name: place for name, place in target.to_profile.items() if place in self.hosts},
            waiting_s=waiting_s,
            batch_backlog_s=backlog_s,
            workspaces=(),
            may_rent=False,
        )

    def preparations(self) -> Iterator[PrepareForHosts]:
        """Has one of the cluster's own nodes find out which models are public.

        Once a host has joined it waits for no opt-in, so that a tenant can book at the moment of its own.
        """
        actual, rentable = self._actual, self._target.opted_in_models if self._target.may_rent else ()
        for name, model in self._target.models.items() if actual.nodes else ():
            is_needed = (self._devices or name in rentable) and model.runs_engines
            if is_needed and not (actual.refusal_of_untrusted(model) or actual.is_cleared(model)):
                yield PrepareForHosts(model, min(actual.nodes))

    def is_safe(self, step: Step) -> bool:
        """Says whether a step of the untrusted hosts' plan names only a model that is known to be public."""
        if isinstance(step, Inspect | Fetch):
            return step.node not in self.hosts or self._actual.is_cleared(step.model)
        return not isinstance(step, Start) or self._actual.is_cleared(step.spec.model)

    def joined(self, own: ReconcileStatus, theirs: ReconcileStatus) -> ReconcileStatus:
        """Returns one status, whose problems say what untrusted hosts can do about them."""
        target, problems, served = self._target, dict(own.models), set()
        for name, problem in own.models.items() if self._devices else ():
            model = target.models[name]
            sharing = self._actual.sharing(model)
            if refusal := self._actual.refusal_of_untrusted(model) or (sharing and sharing.error):
                rest = refusal
            elif not self.untrusted_actual.devices_for(without_adapters(model), in_service=False):
                rest = min(self.untrusted_actual.refusals(model).values(), default="")
            elif name in theirs.models:
                rest = f"On untrusted hosts: {theirs.models[name].summary}"
            else:
                served.add(name)
                rest = only_untrusted(name)
            has_devices = self.trusted_actual.devices_for(model, in_service=False)
            summary = f"{problem.summary if has_devices or not rest else ''} {rest}".strip()
            problems[name] = ServingProblem(summary, problem.detail or theirs.models.get(name, problem).detail)
        running = {engine.spec.model.name for engine in self.untrusted_actual.engines} - theirs.lacking.keys()
        lacking = {n: s for n, s in own.lacking.items() if n not in running or s != target.opted_in_waiting_s.get(n)}
        bookings = {**own.bookings, **theirs.bookings}
        return ReconcileStatus(problems, bookings, own.settled, lacking, frozenset(served), frozenset(running))

    def _wanted_models(self) -> Iterator[tuple[str, ModelConfig]]:
        for name, model in self._target.models.items():
            is_wanted = name in self._target.opted_in_models and model.runs_engines
            if is_wanted and not self._actual.refusal_of_untrusted(model):
                yield name, model


def as_sent(step: Step, actual: ActualState) -> Step:
    """Returns the step with no more of its model than a host needs, if it is for one."""
    match step:
        case Inspect(model) if step.node in actual.hosts:
            read = (cached.metadata for cached in actual.cached_by_node(model).values() if cached.metadata)
            return replace(step, model=for_host(model), commit=next((one.revision for one in read), None))
        case Fetch() if step.node in actual.hosts:
            return replace(step, model=for_host(step.model))
        case Start(spec) if spec.devices[0].node in actual.hosts:
            return replace(step, spec=replace(spec, model=for_host(spec.model)))
        case SetLoras(spec) if spec.devices[0].node in actual.hosts:
            return replace(step, model=for_host(step.model))
    return step
