import argparse
from itertools import product

from loadtest.idle_time import __doc__ as description
from loadtest.idle_time import over_http
from loadtest.idle_time.beside import PROMPTS, SHAPES, Beside, beside, later_s, throughput
from loadtest.scoring import percentile
from loadtest.tables import print_table

_ALONE_S = 120
_SIZES = ("short", "long")


def main() -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", choices=("fake-clock", "real-time"), help="real-time takes under three minutes")
    parser.add_argument("--requests", type=int, default=100, help="spot requests in each case on the fake clock")
    arguments = parser.parse_args()
    if arguments.only != "real-time":
        _print_throughput()
        _print_beside(arguments.requests)
    if arguments.only != "fake-clock":
        over_http.measure()


def _print_throughput() -> None:
    rows = []
    for shape, size in product(SHAPES, PROMPTS):
        ours, bare = throughput(shape, PROMPTS[size], _ALONE_S)
        rows.append([shape, size, f"{bare:,.0f}", f"{ours:,.0f}", f"{ours / bare:.3f}"])
    print_table(("shape", "prompts", "bare engine, tokens/s", "batch, tokens/s", "ratio"), rows)


def _print_beside(requests: int) -> None:
    rows = []
    for shape, size, has_seat in product(SHAPES, _SIZES, (False, True)):
        others = PROMPTS[size]
        without, *runs = (
            beside(shape, batch, others, requests * others.every_s, has_seat=has_seat)
            for batch in (None, *(PROMPTS[name] for name in _SIZES))
        )
        for name, run in zip(_SIZES, runs, strict=True):
            misses = f"{without.seat_misses} / {run.seat_misses} of {run.seat_requests}" if has_seat else "no seat"
            both = (" / ".join(measure(one) for one in (without, run)) for measure in (_first_token, _speed))
            rows.append(
                [shape, size, name, f"{later_s(run, without):.2f}", *both, misses, f"{run.batch_tokens_per_s:,.0f}"]
            )
    headings = ("shape", "others", "batch", "later at p95, s", "first token at p95, s", "spot tokens/s", "seat misses")
    print_table((*headings, "batch tokens/s"), rows)


def _first_token(run: Beside) -> str:
    return f"{percentile((one.wait_s for one in run.spot), 95):.2f}"


def _speed(run: Beside) -> str:
    return f"{percentile((one.tokens_per_s for one in run.spot), 50):.0f}"


if __name__ == "__main__":
    main()
