"""Works out each model's queue and speed from successive scrapes of /metrics."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

_WINDOW_S = 10
"""Speeds are averaged over about this many seconds."""
_PREFIX = "slotbook_"
_COUNTERS = (
    *("tokens_total", "tokens_per_second_sum", "tokens_per_second_count"),
    *("time_to_first_token_seconds_sum", "time_to_first_token_seconds_count"),
)
_WANTED = tuple(f"{_PREFIX}{name}{{" for name in (*_COUNTERS, "queue_depth", "queue_oldest_seconds", "gateway_up"))

_Series = tuple[str, str, str, str]
"""A time series is identified by its metric's name, its node, its model and its tier."""


@dataclass(frozen=True)
class ModelTraffic:
    """One model's queue and speed. The speeds are those of runs that ended lately, since only those are counted."""

    waiting: int = 0
    longest_wait_s: float = 0
    tokens_per_s: float | None = None
    stream_tokens_per_s: float | None = None
    """The mean speed of a single request, where `tokens_per_s` is that of all of them together."""
    first_token_s: float | None = None


class TrafficTracker:
    """Keeps the recent increases of the gateways' counters, from which it computes rates."""

    def __init__(self) -> None:
        self._last_values: dict[_Series, float] = {}
        self._last_s: float | None = None
        self._increases: deque[tuple[float, Counter[tuple[str, str]]]] = deque()
        """For each recent interval, its start and how much each counter rose in it, by metric name and model."""

    @property
    def silent_nodes(self) -> list[str]:
        """The nodes whose gateways did not answer in the last scrape."""
        return [node for (name, node, _, _), value in self._last_values.items() if name == "gateway_up" and not value]

    def read(self, metrics: str, now_s: float) -> dict[str, ModelTraffic]:
        """Takes in the text of a new scrape, and returns each model's traffic."""
        values = _parse(metrics)
        if self._last_s is not None:
            self._increases.append((self._last_s, self._increase_since_last(values)))
        self._last_values, self._last_s = values, now_s
        while len(self._increases) > 1 and now_s - self._increases[0][0] > _WINDOW_S:
            self._increases.popleft()
        increase = sum((part for _, part in self._increases), Counter[tuple[str, str]]())
        gauges: dict[tuple[str, str], list[float]] = defaultdict(list)
        for (name, _, model, _), value in values.items():
            gauges[name, model].append(value)

        def mean(name: str, model: str) -> float | None:
            count = increase[f"{name}_count", model]
            return increase[f"{name}_sum", model] / count if count else None

        return {
            model: ModelTraffic(
                round(sum(gauges["queue_depth", model])),
                max(gauges["queue_oldest_seconds", model], default=0),
                increase["tokens_total", model] / (now_s - self._increases[0][0]) if self._increases else None,
                mean("tokens_per_second", model),
                mean("time_to_first_token_seconds", model),
            )
            for model in {model for _, _, model, _ in values if model}
        }

    def _increase_since_last(self, values: dict[_Series, float]) -> Counter[tuple[str, str]]:
        increase: dict[tuple[str, str], float] = defaultdict(float)
        for series, value in values.items():
            name, node, model, _ = series
            # A gateway that was silent comes back with all that it ever counted, so its first reading is skipped. One
            # that restarted counts from zero again.
            if name in _COUNTERS and self._last_values.get(("gateway_up", node, "", "")):
                earlier = self._last_values.get(series, 0)
                increase[name, model] += value - earlier if value >= earlier else value
        return Counter(increase)


def _parse(metrics: str) -> dict[_Series, float]:
    # The parser is slow, so it is given only the lines that are needed.
    wanted = "\n".join(line for line in metrics.split("\n") if line.startswith(_WANTED))
    return {
        (name.removeprefix(_PREFIX), labels["node"], labels.get("model", ""), labels.get("tier", "")): value
        for family in text_string_to_metric_families(wanted)
        for name, labels, value, *_ in family.samples
        # A batch is meant to wait, so only its tokens say something of the model's health.
        if labels.get("direction") != "input" and (labels.get("tier") != "batch" or name.endswith("tokens_total"))
    }
