"""What time and tokens cost, in integer nanos."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal

from cluster.booking.booking import Booking
from cluster.config import ANY_GPU_TYPE, ModelPrices
from cluster.units import to_nanos


@dataclass(frozen=True)
class TokenPrices:
    input_mtok_nanos: int = 0
    output_mtok_nanos: int = 0

    @classmethod
    def of(cls, prices: ModelPrices) -> "TokenPrices":
        return cls(to_nanos(prices.input_mtok), to_nanos(prices.output_mtok))

    def charge(self, input_tokens: int, output_tokens: int) -> int:
        """Rounded up, so that many tiny requests are not free."""
        millionths = input_tokens * self.input_mtok_nanos + output_tokens * self.output_mtok_nanos
        return -(-millionths // 1_000_000)


def hour_price(table: Mapping[str, Decimal], device_type: str) -> int:
    """The longest entry whose words the type contains, so H100 prices an NVIDIA H100 80GB HBM3."""
    words = _words(device_type)
    matches = [entry for entry in table if _words(entry) <= words]
    entry = max(matches, key=len, default=ANY_GPU_TYPE)
    return to_nanos(table.get(entry, Decimal(0)))


def time_charge(hour_nanos: int, duration: timedelta) -> int:
    microsecond = timedelta(microseconds=1)
    return hour_nanos * (duration // microsecond) // (timedelta(hours=1) // microsecond)


def full_price(booking: Booking) -> int:
    return time_charge(booking.hour_nanos, booking.end - booking.start)


def charged(booking: Booking, now: datetime) -> int:
    """So far. Only active time is paid for."""
    if booking.settled_nanos is not None:
        return booking.settled_nanos
    if not booking.is_active:
        return 0
    return time_charge(booking.hour_nanos, min(max(now, booking.start), booking.end) - booking.start)


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))
