"""Replays production traces on four seats beside 32 spot streams, and compares with the bare engine.

Run it with `python -m loadtest.traces`. It uses a fake clock, which takes seconds, unless it is given `--real-time`.
"""

import argparse
import itertools
import json
from collections.abc import Iterator, Mapping

from cluster.engines.simulator.shapes import SHAPES
from loadtest.traces import on_fake_clock, over_http
from loadtest.traces.engines import MODES, EngineChoice
from loadtest.traces.outcome import pooled
from loadtest.traces.references import References
from loadtest.traces.report import Row, bare_cells, plotted, print_rows, reference_cells, seat_cells
from loadtest.traces.workloads import SPOT_STREAMS, WORKLOADS, load


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m loadtest.traces", description=__doc__)
    add = parser.add_argument
    add("traces", nargs="*", default=list(WORKLOADS), help="paths of traces, or chat or long for drawn requests")
    add("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES)[:3])
    add("--modes", nargs="+", choices=MODES, default=["provider", "engine"])
    add("--chunk", type=int, help="a provider's tokens in a step, in place of vLLM's default")
    add("--seeds", nargs="+", type=int, default=[1])
    add("--minutes", type=float, default=8)
    add("--no-references", action="store_true", help="leave out the search for the best constant limit")
    clock = parser.add_mutually_exclusive_group()
    clock.add_argument("--pool", action="store_true", help="print one row for all the seeds together")
    clock.add_argument("--real-time", action="store_true", help="run every case at once, through `slotbook up`")
    add(
        "--bare",
        nargs="+",
        choices=["best", *map(str, range(SPOT_STREAMS + 1))],
        default=[],
        metavar="STREAMS",
        help="in real time, also run bare engines with so many spot streams; best is what the fake clock finds",
    )
    add("--save", type=argparse.FileType("w"), help="in real time, write what `loadtest.traces.plot` draws")
    options = parser.parse_args()
    if (options.bare or options.save) and not options.real_time:
        parser.error("--bare and --save need --real-time")
    if not 0 < options.minutes <= 100:
        parser.error("--minutes must be above 0, and at most 100")
    return options


def _choices(options: argparse.Namespace) -> list[EngineChoice]:
    return [
        EngineChoice(*pair, options.chunk) for pair in dict.fromkeys(itertools.product(options.shapes, options.modes))
    ]


def with_fake_clock(options: argparse.Namespace, every: Mapping[str, References]) -> list[Row]:
    rows, groups = [], [options.seeds] if options.pool else [[seed] for seed in options.seeds]
    for references, choice, seeds in itertools.product(every.values(), _choices(options), groups):
        workload, duration_s = references.workload, references.duration_s
        outcome = pooled([on_fake_clock.through_slotbook(workload, choice, seed, duration_s) for seed in seeds])
        rows.append(Row(workload, choice, seeds, outcome, references))
    print_rows("Through Slotbook, on a fake clock:", map(seat_cells, rows))
    return rows


def in_real_time(options: argparse.Namespace, every: Mapping[str, References]) -> list[Row]:
    def bare_streams(case: over_http.Case, seats: int) -> Iterator[int]:
        yield from (int(streams) for streams in options.bare if streams != "best")
        if "best" in options.bare:
            best = every[case.workload.name].best_limit(case.choice, [case.seed], seats, case.workload.kept_share)
            yield best.spot_streams if best else 0

    workloads = [references.workload for references in every.values()]
    cases = [over_http.Case(*one) for one in itertools.product(workloads, _choices(options), set(options.seeds))]
    results = over_http.replay_all(cases, 60 * options.minutes, bare_streams)
    rows, bare, saved = [], [], []
    for case in cases:
        outcomes = results[case.name]
        rows.append(Row(case.workload, case.choice, [case.seed], outcomes[None], every[case.workload.name]))
        bare += [bare_cells(rows[-1], streams, one) for streams, one in outcomes.items() if streams is not None]
        saved += [plotted(rows[-1], streams, one) for streams, one in outcomes.items()]
    print_rows("Through Slotbook, in real time:", map(seat_cells, rows))
    print_rows("On the bare engine, in real time, with ratios of output and input:", bare)
    if options.save:
        with options.save:
            json.dump(saved, options.save)
    return rows


def main() -> None:
    options = parse()
    every = {workload.name: References(workload, 60 * options.minutes) for workload in map(load, options.traces)}
    if len(every) < len(options.traces):
        raise SystemExit("Give at most one trace of chat, and one of long conversations.")
    rows = (in_real_time if options.real_time else with_fake_clock)(options, every)
    if not options.no_references:
        print_rows("On the bare engine and a fake clock, with output and input tokens/s:", map(reference_cells, rows))


if __name__ == "__main__":
    main()
