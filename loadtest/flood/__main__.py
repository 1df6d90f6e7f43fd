"""Measures a seat's speed beside 64 spot streams with long prompts: on the bare engine, on Slotbook and on its peers.

Run it with `python -m loadtest.flood`. With `--targets slotbook direct` it needs neither LiteLLM nor vllm-router.
"""

import argparse
from collections.abc import Sequence

from loadtest import peers
from loadtest.flood import lending, targets
from loadtest.flood.curves import CURVES
from loadtest.flood.report import LABELS, off_tier, print_results
from loadtest.flood.targets import CurveResults

_TARGETS = [*LABELS, "lending"]
_PEERS = {"vllm-router": "vllm-router", "litellm": "litellm", "litellm-tuned": "litellm"}
_AT_ONCE = 3
"""More floods than this would leave two cores so little to spare that the gateway is measured, not the engine."""


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m loadtest.flood", description=__doc__)
    parser.add_argument("--curves", nargs="+", choices=CURVES, default=list(CURVES), help="peers get only the first")
    parser.add_argument("--targets", nargs="+", choices=_TARGETS, default=_TARGETS)
    parser.add_argument("--requests", type=int, default=100, help="of the seat on Slotbook, about 2 s each")
    parser.add_argument("--reference-requests", type=int, help="for a constant limit to stand (as --requests)")
    parser.add_argument("--duration", type=float, default=30, help="seconds on the others; twice for litellm-tuned")
    parser.add_argument("--bursts", type=int, default=8, help="of the seat that lends, one a minute")
    parser.add_argument("--litellm-limit", type=int, help="spot streams (the curve's own, or else the reference's)")
    options = parser.parse_args()
    options.litellm_limit = options.litellm_limit or CURVES[options.curves[0]].litellm_limit
    if "litellm-tuned" in options.targets and "reference" not in options.targets and not options.litellm_limit:
        parser.error("litellm-tuned needs --litellm-limit, or the reference among --targets")
    return options


def side_by_side(every: Sequence[CurveResults]) -> list[list[CurveResults]]:
    """Groups the curves that can be flooded at the same time. A real engine always runs alone."""
    simulated = [one for one in every if one.curve.costs]
    groups = [simulated[first : first + _AT_ONCE] for first in range(0, len(simulated), _AT_ONCE)]
    return groups + [[one] for one in every if not one.curve.costs]


def measure(group: Sequence[CurveResults], with_peers: CurveResults, options: argparse.Namespace) -> None:
    """Floods every chosen target for one group of curves. Only the curve `with_peers` is also run on the peers."""
    chosen, real = set(options.targets), not group[0].curve.costs
    if "slotbook" in chosen or real:
        targets.on_slotbook(group, options.requests if "slotbook" in chosen else 0)
    if "reference" in chosen:
        targets.find_references(group, options.reference_requests or options.requests)
    if with_peers is not group[0]:
        chosen -= {*_PEERS, "lending"}
    if "lending" in chosen and not real:
        lending.measure(with_peers, options.bursts)
    rows = [(results, "direct") for results in group if "direct" in chosen]
    rows += [(with_peers, "vllm-router")] * ("vllm-router" in chosen)
    for at_once in [[row] for row in rows] if real else [rows] * bool(rows):
        targets.without_limits(at_once, options.duration)
    if "litellm" in chosen:
        targets.on_litellm(with_peers, "litellm", {}, options.duration)
    if "litellm-tuned" in chosen and (limit := options.litellm_limit or with_peers.limit):
        with_peers.litellm_limit = limit
        targets.on_litellm(with_peers, "litellm-tuned", {"spot": limit}, 2 * options.duration)


def main() -> None:
    options = parse()
    for name in set(options.targets) & set(_PEERS):
        peers.program(_PEERS[name])  # A missing program is better found now than in ten minutes.
    every = [CurveResults(CURVES[name]) for name in dict.fromkeys(options.curves)]
    for group in side_by_side(every):
        measure(group, every[0], options)
        for results in group:
            print_results(results)
    if any(off_tier(results.outcomes["slotbook"]) for results in every if "slotbook" in results.outcomes):
        raise SystemExit("Some of the seat's requests were not served as a seat.")


if __name__ == "__main__":
    main()
