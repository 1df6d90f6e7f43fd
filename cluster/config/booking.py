"""Defines the `prices` and `capacity` sections of the configuration, which set the terms of bookings."""

import re
from datetime import timedelta
from typing import Self

from pydantic import (
    Field,
    ValidationInfo,
    field_validator,
)

from cluster.common.units import Amount, Duration, format_duration
from cluster.config.section import Count, Section, as_text

ANY_GPU_TYPE = "default"
"""This entry of a price table applies to the types of GPU that no other entry matches."""


class PricesConfig(Section):
    """The prices of whole devices."""

    gpu_hour: dict[str, Amount] = Field(default={})
    """This maps each type of GPU to the price of an hour. A single amount is the price of every type."""

    @field_validator("gpu_hour", mode="before")
    @classmethod
    def _price_table(cls, price: object) -> object:
        if isinstance(price, dict):
            return {as_text(gpu_type): amount for gpu_type, amount in price.items()}
        return {ANY_GPU_TYPE: price}


class CapacityConfig(Section):
    """The limits on bookings. The ledger keeps every version."""

    furthest_start: Duration = timedelta(days=90)
    longest_booking: Duration | None = None
    shortest_booking: Duration | None = None
    slowest_seat: Amount | None = None
    cancel_notice: Duration | None = None
    cancel_fee_percent: Count = Field(default=0, ge=0, le=100)
    gpus_at_once: Count | None = Field(default=None, ge=0, le=1_000_000)
    gpu_hours_per_week: Amount | None = None
    engine_starts_per_hour: Count | None = Field(default=None, ge=0, le=1_000_000)
    seat_margin_percent: Count = Field(default=10, ge=0, le=90)

    def require_consistent(self) -> Self:
        """Refuses limits that no booking could meet. Call it on limits that are being set.

        It is not a validator, because the log may hold an old version that would fail it.
        """
        if self.shortest_booking and self.longest_booking and self.shortest_booking > self.longest_booking:
            shortest, longest = format_duration(self.shortest_booking), format_duration(self.longest_booking)
            raise ValueError(
                f"the shortest booking, {shortest}, would be longer than the longest, {longest}, so nothing could be "
                "booked. Change one of them"
            )
        return self

    @field_validator("*", mode="before")
    @classmethod
    def _read_limit(cls, value: object, info: ValidationInfo) -> object:
        """Reads "none" as the default, and requires a unit on durations that come from a file."""
        field, text = cls.model_fields[info.field_name or ""], str(value).strip().lower()
        if text == "none" or (info.field_name == "cancel_notice" and re.fullmatch(r"0\s*[a-z]*", text)):
            return field.default
        is_duration = info.field_name in ("furthest_start", "longest_booking", "shortest_booking", "cancel_notice")
        if is_duration and info.context and isinstance(value, int | float):  # In a file, 90 hardly means seconds.
            raise ValueError(f"{value} has no unit. Write one, as in {value}d or {value}h")
        return value
