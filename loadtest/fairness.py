"""Measures the shares of two backlogged tenants, one of which has ten times the connections of the other.

Run it with `python -m loadtest.fairness`.
"""

import argparse
import asyncio
from collections import Counter
from collections.abc import Mapping
from contextlib import AsyncExitStack
from functools import partial

import uvloop

from loadtest.harness import Simulated, Target, slotbook
from loadtest.load_client import LoadClient, in_background
from loadtest.scoring import StreamResult
from loadtest.tables import print_table
from loadtest.workload import RequestShape

MODEL = Simulated("shared", 4, "--step-ms 1 --sequence-ms 0.25 --prefill-ms 0.005")
CONNECTIONS = {"few": 8, "many": 80}
"""Even the smaller tenant could fill every slot twice, so both always have a request waiting."""
SMALL, LARGE = RequestShape(prompt=(20, 60), answer=(20, 60)), RequestShape(prompt=(200, 600), answer=(60, 140))
CASES = {"same size": {"few": SMALL, "many": SMALL}, "many's are larger": {"few": SMALL, "many": LARGE}}

_WARM_UP_S = 3


async def compete(case: str, targets: Mapping[str, Target], duration_s: float) -> list[str]:
    """Runs both tenants for a time, and returns the table's row of their shares."""
    served: Counter[str] = Counter()

    def count(tenant: str, result: StreamResult) -> None:
        served[tenant] += result.input_tokens + result.tokens

    async with AsyncExitStack() as stack:
        senders = {tenant: await stack.enter_async_context(LoadClient(target)) for tenant, target in targets.items()}
        async with in_background(
            sender.keep_sending(CASES[case][tenant].draw, f"{tenant} {number}", partial(count, tenant))
            for tenant, sender in senders.items()
            for number in range(CONNECTIONS[tenant])
        ):
            await asyncio.sleep(_WARM_UP_S)
            served.clear()
            await asyncio.sleep(duration_s)
    total = served.total() or 1
    errors = sum((sender.errors for sender in senders.values()), Counter[str]())
    shares = [f"{served[tenant] / total:.1%}" for tenant in CONNECTIONS]
    gap = abs(served["few"] - served["many"]) / (total / 2)
    return [case, *shares, f"{gap:.1%}", f"{served.total():,}", str(dict(errors) or "none")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--duration", type=float, default=20, help="seconds for each case")
    options = parser.parse_args()

    with slotbook({"models": [MODEL.config()]}) as server:
        server.wait_for_profiles()
        rows = []
        for number, case in enumerate(CASES):  # Each case has new tenants, so that no debt carries over.
            targets = {name: server.target(MODEL.name, server.tenant(f"{name}-{number}")) for name in CONNECTIONS}
            rows.append(uvloop.run(compete(case, targets, options.duration)))
    shares = [f"share of {count} connections" for count in CONNECTIONS.values()]
    print_table(["requests", *shares, "difference over the mean", "tokens in and out", "errors"], rows)


if __name__ == "__main__":
    main()
