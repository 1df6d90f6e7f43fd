"""Says which bookings an untrusted host may serve, and why hosts are no help where a model cannot be booked."""

from collections.abc import Mapping
from dataclasses import dataclass

from cluster.booking import pricing
from cluster.common.errors import Forbidden, Refusal, Unavailable
from cluster.config.models import ModelConfig
from cluster.config.schema import Config
from cluster.protocol.actual_state import ActualState
from cluster.protocol.booking import Booking
from cluster.protocol.host_models import only_untrusted


@dataclass(frozen=True)
class HostRules:
    config: Config
    models: Mapping[str, ModelConfig]
    actual: ActualState
    opted_in: frozenset[str]

    def untrusted_host_of(self, booking: Booking) -> str | None:
        status = self.actual.by_id.get(booking.devices[0]) if self.actual.hosts else None
        return status.device.node if status and not self.actual.is_trusted(status.device.node) else None

    def is_misplaced(self, booking: Booking) -> bool:
        """Says whether the booking is on an untrusted host that may not serve it."""
        if not self.untrusted_host_of(booking):
            return False
        model = self.models.get(booking.model)
        return booking.tenant not in self.opted_in or bool(model and self.actual.refusal_of_untrusted(model))

    def is_priced_as(self, host: str, claimed_type: str) -> bool:
        """A booking keeps its price, so a host must not get it by only claiming its type of GPU."""
        table = self.config.prices.gpu_hour
        return pricing.hour_price(table, self.actual.hosts[host].gpu_type) == pricing.hour_price(table, claimed_type)

    def explained(
        self, refusal: Refusal, model: ModelConfig, tenant: str | None, *, untrusted_can_serve: bool
    ) -> Refusal:
        """Says why hosts are no help, where a model cannot be booked elsewhere."""
        actual, refusal = self.actual, self._with_absent_hosts(refusal, model, tenant)
        if all(map(actual.is_trusted, actual.offers)) or not model.runs_engines:
            return refusal
        if not untrusted_can_serve:
            refusal.message = f"{refusal.message} {min(actual.refusals(model).values(), default='')}".strip()
            return refusal
        if tenant in self.opted_in:
            message = f"Only untrusted hosts can serve {model.name}, and the hub has yet to say that it is public."
            return Unavailable("no_device_in_service", message)
        message = only_untrusted(model.name)
        if isinstance(refusal, Unavailable):  # The other devices may come back, so the booking can wait for them.
            return Unavailable(refusal.code, f"{refusal.message} {message}")
        return Forbidden("untrusted_host", message, param="model")

    def _with_absent_hosts(self, refusal: Refusal, model: ModelConfig, tenant: str | None) -> Refusal:
        """The devices of a host that is switched off are not listed, but a booking can wait for them."""
        actual = self.actual
        absent = (host for host in actual.hosts.keys() - actual.offers.keys() if not actual.refusal(model, host))
        may_return = any(actual.is_trusted(host) or tenant in self.opted_in for host in absent)
        if refusal.code == "not_bookable" and model.runs_engines and may_return:
            message = f"No device that can serve {model.name} is in service now. Some hosts are not connected."
            return Unavailable("no_device_in_service", message)
        return refusal
