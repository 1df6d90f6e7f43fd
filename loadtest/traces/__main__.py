"""Replays production traces on four seats beside 32 spot streams, and compares with the bare engine.

Run it with `python -m loadtest.traces`. It uses a fake clock, which takes seconds, unless it is given `--real-time`.
"""

import argparse
import itertools

from loadtest.traces import on_fake_clock
from loadtest.traces.engines import MODES, SHAPE_NAMES, EngineChoice
from loadtest.traces.outcome import pooled
from loadtest.traces.references import References
from loadtest.traces.report import Row, print_rows, reference_cells, seat_cells
from loadtest.traces.workloads import WORKLOADS, load


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m loadtest.traces", description=__doc__)
    add = parser.add_argument
    add("traces", nargs="*", default=list(WORKLOADS), help="paths of traces, or chat or long for drawn requests")
    add("--shapes", nargs="+", choices=SHAPE_NAMES, default=SHAPE_NAMES[:3])
    add("--modes", nargs="+", choices=MODES, default=MODES)
    add("--chunk", type=int, help="a provider's tokens in a step, in place of vLLM's default; 0 is no limit")
    add("--seeds", nargs="+", type=int, default=[1])
    add("--pool", action="store_true", help="print one row for all the seeds together")
    add("--minutes", type=float, default=8)
    add("--no-references", action="store_true", help="leave out the bare engine, which takes most of the time")
    return parser.parse_args()


def main() -> None:
    options, rows = parse(), []
    duration_s = 60 * options.minutes
    for workload in map(load, options.traces):
        references = References(workload, duration_s)
        for shape, mode in itertools.product(options.shapes, options.modes):
            choice = EngineChoice(shape, mode, options.chunk)
            for seeds in [options.seeds] if options.pool else [[seed] for seed in options.seeds]:
                outcome = pooled([on_fake_clock.through_slotbook(workload, choice, seed, duration_s) for seed in seeds])
                rows.append(Row(workload, choice, seeds, outcome, references))
    print_rows("Through Slotbook:", map(seat_cells, rows))
    if not options.no_references:
        print_rows("On the bare engine, with output and input tokens/s:", map(reference_cells, rows))


if __name__ == "__main__":
    main()
