"""The two limits on a whole connection: how much may be in flight, and how often messages may come."""

import math

_LEAST_IN_FLIGHT_BYTES = 64 * 1024
_QUEUE_S = 0.5

_MESSAGE_S = 0.002
_FRAME_S = 0.00002
"""A sender waits this long for each message and for each frame in it, which allows 500 and 50,000 in a second."""


class CongestionWindow:
    """Keeps about half a second of data in flight, whatever the link's speed.

    Sockets and proxies would queue megabytes, and on a slow link every token and call would wait behind those.
    """

    def __init__(self) -> None:
        self.in_flight = 0
        self._recent_bytes = 0.0
        self._acknowledged_s = -math.inf

    @property
    def is_full(self) -> bool:
        return self.in_flight >= max(_LEAST_IN_FLIGHT_BYTES, self._recent_bytes)

    def acknowledge(self, size: int, now_s: float) -> None:
        self.in_flight -= size
        self._recent_bytes = self._recent_bytes * math.exp((self._acknowledged_s - now_s) / _QUEUE_S) + size
        self._acknowledged_s = now_s


class MessageRate:
    """A token bucket, by which a sender paces itself and a receiver tells that it is being flooded."""

    def __init__(self, burst_s: float, speed: float = 1) -> None:
        self._burst_s, self._speed = burst_s, speed
        self._due_s = -math.inf

    def count(self, frames: int, now_s: float) -> float:
        """Counts a message, and returns the seconds until the next is allowed. Zero or less means now."""
        self._due_s = max(self._due_s, now_s - self._burst_s) + (_MESSAGE_S + frames * _FRAME_S) / self._speed
        return self._due_s - now_s
