"""Draws the results of one curve as the README's picture."""

import random
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from loadtest.flood.curves import SPOT_STREAMS
from loadtest.flood.lending import STREAMS
from loadtest.flood.report import LENDING_LABELS, labelled
from loadtest.flood.targets import CurveResults
from loadtest.scoring import FIRST_TOKEN_WITHIN_S

_OUR_ROWS = ("Slotbook", LENDING_LABELS["lent"], LENDING_LABELS["idle"])
_KEPT, _MISSED, _OURS, _OTHERS, _INK = "#1f6feb", "#d9622b", "#1f6feb", "#b4bcc6", "#24292f"


def draw(results: CurveResults, file: Path) -> None:
    rate, outcomes, scatter = results.curve.rate, labelled(results), random.Random(0)
    figure = Figure(figsize=(9.5, 1.5 + 0.42 * len(outcomes)), layout="constrained")
    speed, total = figure.subplots(1, 2, sharey=True, width_ratios=(2, 1))
    # A proxy that falls behind gives a late answer all at once, at a speed that would squeeze out the rest.
    fastest = 2.5 * rate
    rows = [row + (label in LENDING_LABELS.values()) for row, label in enumerate(outcomes)]
    for row, (label, outcome) in zip(rows, outcomes.items(), strict=True):
        weight = "bold" if label in _OUR_ROWS else "normal"
        speed.scatter(
            [min(result.tokens_per_s, fastest) for result in outcome.seat],
            [row + scatter.uniform(-0.22, 0.22) for _ in outcome.seat],
            c=[_KEPT if result.meets_promise(rate) else _MISSED for result in outcome.seat],
            s=16,
            alpha=0.7,
            linewidths=0,
            clip_on=False,
        )
        kept = (
            f"{sum(result.meets_promise(rate) for result in outcome.seat)} of {len(outcome.seat)} kept"
            if outcome.seat
            else ""
        )
        speed.text(1.34 * fastest, row, kept, ha="right", va="center", weight=weight, color=_INK)
        bar = total.barh(row, outcome.tokens_per_s, height=0.55, color=_OURS if label in _OUR_ROWS else _OTHERS)
        total.bar_label(bar, fmt="%.0f", padding=4, weight=weight, color=_INK)

    if "lent" in results.outcomes:
        heading = f"Slotbook, a {STREAMS}-stream seat used a tenth of the time or never"
        speed.text(0, rows[-len(LENDING_LABELS)] - 0.85, heading, va="center", color=_INK, backgroundcolor="white")
    speed.axvline(rate, color=_INK, linestyle="--", linewidth=1)
    speed.text(rate, -0.62, f" promised: {rate:g}", va="center", color=_INK)
    speed.set(xlim=(0, 1.37 * fastest), ylim=(rows[-1] + 0.5, -0.9))
    ticks = [fastest * part / 5 for part in range(6)]
    speed.set_xticks(ticks, [*(f"{tick:g}" for tick in ticks[:-1]), f"≥ {fastest:g}"])
    speed.spines["bottom"].set_bounds(0, fastest)
    speed.set_xlabel(f"tokens/s; orange is too slow, or over {FIRST_TOKEN_WITHIN_S} s to the first token")
    speed.set_yticks(rows, list(outcomes))
    for tick in speed.get_yticklabels():
        tick.set_fontweight("bold" if tick.get_text() in _OUR_ROWS else "normal")
    speed.set_title(f"Each seat request, beside {SPOT_STREAMS} streams of long prompts", loc="left")
    total.set_title("All tenants' output", loc="left")
    total.set_xlabel("tokens/s")
    total.margins(x=0.18)
    for axes in (speed, total):
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.tick_params(left=False)
    with rc_context({"svg.hashsalt": "flood"}):  # Without a fixed salt the file's ids would differ each time.
        figure.savefig(file, dpi=160, facecolor="white")
