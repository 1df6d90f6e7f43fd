"""Draws the README's picture from what `loadtest.traces --real-time --save FILE` wrote.

Run it with `python -m loadtest.traces.plot FILE...`.
"""

import argparse
import json
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from loadtest.traces.workloads import RATE, SPOT_STREAMS

_OURS, _MISSED, _OTHERS, _INK = "#1f6feb", "#d9622b", "#b4bcc6", "#24292f"
_TRACES = {"chat": "Chat", "long": "Long conversations"}
_FASTEST = 2 * RATE


def draw(runs: Sequence[dict[str, Any]], file: Path) -> None:
    """Draws a row for each run: under each trace's name, the bare engine from the most spot streams, then Slotbook."""
    runs = sorted(runs, key=lambda run: (run["trace"], run["spot_streams"] is None, -(run["spot_streams"] or 0)))
    traces, scatter = list(dict.fromkeys(run["trace"] for run in runs)), random.Random(0)
    rows = [number + 1 + traces.index(run["trace"]) for number, run in enumerate(runs)]
    figure = Figure(figsize=(9.5, 1.2 + 0.42 * (rows[-1] + 1)), layout="constrained")
    speed, output, prompts = figure.subplots(1, 3, sharey=True, width_ratios=(3.2, 1, 1))
    for row, run in zip(rows, runs, strict=True):
        is_ours, speeds = run["spot_streams"] is None, run["speeds"]
        style = {"weight": "bold" if is_ours else "normal", "color": _INK}
        if row - 1 not in rows:
            heading = f"{_TRACES[run['trace']]}, {run['seats']} seat{'s' * (run['seats'] != 1)}"
            speed.text(0, row - 0.8, heading, va="center", style="italic", color=_INK, backgroundcolor="white")
        speed.scatter(
            [min(one, _FASTEST) for one in speeds],
            [row + scatter.uniform(-0.25, 0.25) for _ in speeds],
            c=[_OURS if one >= RATE else _MISSED for one in speeds],
            s=12,
            alpha=0.6,
            linewidths=0,
            clip_on=False,
        )
        kept = f"{sum(one >= RATE for one in speeds)} of {len(speeds)} kept"
        speed.text(1.42 * _FASTEST, row, kept, ha="right", va="center", **style)
        for axes, total in ((output, run["output_per_s"]), (prompts, run["input_per_s"])):
            bar = axes.barh(row, total, height=0.55, color=_OURS if is_ours else _OTHERS)
            axes.bar_label(bar, fmt="{:,.0f}", padding=4, **style)

    speed.axvline(RATE, color=_INK, linestyle="--", linewidth=1)
    speed.text(RATE, 0.2, f" promised: {RATE}", va="center", color=_INK)
    speed.set(xlim=(0, 1.45 * _FASTEST), ylim=(rows[-1] + 0.5, -0.3), xlabel="tokens/s; orange is too slow")
    ticks = range(0, _FASTEST + 1, RATE // 2)
    speed.set_xticks(ticks, [*map(str, ticks[:-1]), f"≥ {_FASTEST}"])
    speed.spines["bottom"].set_bounds(0, _FASTEST)
    speed.set_yticks(rows, [_label(run["spot_streams"]) for run in runs])
    speed.set_title("Each request of the seats' tenants", loc="left")
    for axes, title in ((output, "All output"), (prompts, "All input")):
        axes.set_title(title, loc="left")
        axes.set(xlabel="tokens/s", xmargin=0.5)
    for axes in (speed, output, prompts):
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.tick_params(left=False)
    with rc_context({"svg.hashsalt": "traces"}):  # Without a fixed salt the file's ids would differ each time.
        figure.savefig(file, dpi=160, facecolor="white")


def _label(spot_streams: int | None) -> str:
    if spot_streams is None:
        return f"Slotbook, {SPOT_STREAMS} spot streams"
    return f"Bare engine, {spot_streams or 'no'} spot stream{'s' * (spot_streams != 1)}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m loadtest.traces.plot", description=__doc__)
    parser.add_argument("files", nargs="+", type=argparse.FileType())
    parser.add_argument("--shape", default="32b-h100")
    parser.add_argument("--mode", default="engine")
    parser.add_argument("--seed", default="1")
    parser.add_argument("--to", type=Path, default=Path(__file__).parents[2] / "docs/traces.svg")
    options = parser.parse_args()
    wanted = {"shape": options.shape, "as": options.mode, "seed": options.seed}
    if not (runs := [run for file in options.files for run in json.load(file) if wanted.items() <= run.items()]):
        raise SystemExit(f"The files have no run of {options.shape} as {options.mode} with seed {options.seed}.")
    draw(runs, options.to)


if __name__ == "__main__":
    main()
