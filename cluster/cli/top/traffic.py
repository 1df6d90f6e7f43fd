"""Each model's queue and speed, from successive readings of /metrics."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

_WINDOW_S = 10
_PREFIX = "slotbook_"
_SUMS = (
    *("tokens_total", "tokens_per_second_sum", "tokens_per_second_count"),
    *("time_to_first_token_seconds_sum", "time_to_first_token_seconds_count"),
)
_WANTED = tuple(f"{_PREFIX}{name}{{" for name in (*_SUMS, "queue_depth", "queue_oldest_seconds", "gateway_up"))

_Series = tuple[str, str, str, str]
"""Name, node, model and tier."""


@dataclass(frozen=True)
class Flow:
    """Speeds are of the runs that have ended lately, since only those are counted."""

    waiting: int = 0
    longest_wait_s: float = 0
    tokens_per_s: float | None = None
    each_tokens_per_s: float | None = None
    first_token_s: float | None = None


class Traffic:
    def __init__(self) -> None:
        self._last: dict[_Series, float] = {}
        self._last_s: float | None = None
        self._gains: deque[tuple[float, Counter[tuple[str, str]]]] = deque()
        """Since when, and how much by name and model."""

    @property
    def silent_nodes(self) -> list[str]:
        return [node for (name, node, _, _), value in self._last.items() if name == "gateway_up" and not value]

    def read(self, metrics: str, now_s: float) -> dict[str, Flow]:
        values = _parse(metrics)
        if self._last_s is not None:
            self._gains.append((self._last_s, self._gained(values)))
        self._last, self._last_s = values, now_s
        while len(self._gains) > 1 and now_s - self._gains[0][0] > _WINDOW_S:
            self._gains.popleft()
        gained = sum((gain for _, gain in self._gains), Counter[tuple[str, str]]())
        gauges: dict[tuple[str, str], list[float]] = defaultdict(list)
        for (name, _, model, _), value in values.items():
            gauges[name, model].append(value)

        def mean(name: str, model: str) -> float | None:
            count = gained[f"{name}_count", model]
            return gained[f"{name}_sum", model] / count if count else None

        return {
            model: Flow(
                round(sum(gauges["queue_depth", model])),
                max(gauges["queue_oldest_seconds", model], default=0),
                gained["tokens_total", model] / (now_s - self._gains[0][0]) if self._gains else None,
                mean("tokens_per_second", model),
                mean("time_to_first_token_seconds", model),
            )
            for model in {model for _, _, model, _ in values if model}
        }

    def _gained(self, values: dict[_Series, float]) -> Counter[tuple[str, str]]:
        gained: dict[tuple[str, str], float] = defaultdict(float)
        for series, value in values.items():
            name, node, model, _ = series
            # A gateway that was silent comes back with all that it ever counted, and one that restarted from zero.
            if name in _SUMS and self._last.get(("gateway_up", node, "", "")):
                earlier = self._last.get(series, 0)
                gained[name, model] += value - earlier if value >= earlier else value
        return Counter(gained)


def _parse(metrics: str) -> dict[_Series, float]:
    wanted = "\n".join(line for line in metrics.split("\n") if line.startswith(_WANTED))  # the parser is slow
    return {
        (name.removeprefix(_PREFIX), labels["node"], labels.get("model", ""), labels.get("tier", "")): value
        for family in text_string_to_metric_families(wanted)
        for name, labels, value, *_ in family.samples
        if labels.get("direction") != "input"
    }
