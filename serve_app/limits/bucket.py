"""An amount that refills at a steady rate, up to a size."""


class Bucket:
    def __init__(self, size: float, per_s: float, now_s: float) -> None:
        self.size = size
        self._per_s = per_s
        self._level = size
        self._at_s = now_s

    def level(self, now_s: float) -> float:
        return min(self.size, self._level + self._per_s * (now_s - self._at_s))

    def take(self, amount: float, now_s: float) -> None:
        """It may fall below zero. A negative amount is given back."""
        self._level, self._at_s = min(self.size, self.level(now_s) - amount), now_s

    def wait_s(self, amount: float, now_s: float) -> float:
        """Until it holds so much."""
        return max(0, (amount - self.level(now_s)) / self._per_s)
