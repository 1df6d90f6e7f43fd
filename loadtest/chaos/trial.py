"""Injects the faults one after another, each once Slotbook has recovered from the last, and then runs the checks."""

import time
from collections import Counter
from collections.abc import Sequence
from functools import partial

from cluster.common.paths import Paths
from cluster.control.registry import SCHEMA
from cluster.ledger.log import Log
from cluster.ledger.stores import Folder
from loadtest.chaos import checks, load
from loadtest.chaos.bare import lend_and_take_back
from loadtest.chaos.batches import Batcher
from loadtest.chaos.client import CallFailed
from loadtest.chaos.deployment import ChaosDeployment, Unhealthy
from loadtest.chaos.faults import inject
from loadtest.chaos.plan import Fault
from loadtest.chaos.report import FaultOutcome, print_report
from loadtest.chaos.waitlist import Waiter
from loadtest.chaos.workspaces import outlive_an_owner

_SETTLE_WITHIN_S = 120


def run(deployment: ChaosDeployment, faults: Sequence[Fault], seed: int) -> bool:
    """Runs the whole trial, prints the report, and returns whether every fault was survived."""
    deployment.open()
    before, outcomes, began_s = checks.count_processes(deployment), [], time.monotonic()
    waiter = Waiter(deployment, seed)
    with load.locust(deployment), load.Booker(deployment, seed), waiter, Batcher(deployment) as batcher:
        for number, fault in enumerate(faults, 1):
            print(f"{time.strftime('%X')} Fault {number} of {len(faults)}: {fault.kind}")
            outcomes.append(outcome := _inject_and_recover(deployment, fault))
            if outcome.healthy_s is None:
                break
            print(f"    Recovered in {outcome.recovery_s:.1f} s, and all well in {outcome.healthy_s:.1f} s")
    print(f"\n{len(outcomes)} faults of seed {seed} took {(time.monotonic() - began_s) / 60:.0f} minutes.")
    lend_and_take_back(deployment)
    outlive_an_owner(deployment)
    _check(deployment, batcher, waiter, outcomes, before)
    print_report(outcomes, deployment.client.history)
    return not deployment.client.history.findings


def _inject_and_recover(deployment: ChaosDeployment, fault: Fault) -> FaultOutcome:
    outcome = FaultOutcome(fault.kind, time.time())
    try:
        probe, over_s = inject(deployment, fault), time.monotonic()
        deployment.until(probe)
        outcome.recovery_s = time.monotonic() - over_s
        deployment.until(deployment.require_healthy)
        outcome.healthy_s = time.monotonic() - over_s
    except (Unhealthy, CallFailed) as error:
        deployment.add_finding(f"It did not recover, so no more faults follow: {error}.")
    outcome.ended = time.time()
    return outcome


def _check(
    deployment: ChaosDeployment,
    batcher: Batcher,
    waiter: Waiter,
    outcomes: Sequence[FaultOutcome],
    before: Counter[str],
) -> None:
    client, history = deployment.client, deployment.client.history
    try:
        deployment.until(batcher.require_ended, _SETTLE_WITHIN_S)
        deployment.until(partial(checks.require_no_leaks, deployment, before), _SETTLE_WITHIN_S)
    except Unhealthy as error:
        deployment.add_finding(f"Something has leaked: {error}.")
    texts: list[str] = []
    try:
        texts += checks.forgotten_by_ledger(client)  # This also makes every gateway send its usage to the ledger.
        deployment.ray.run("slotbook", "ledger", "verify", "--state-dir", deployment.ray.state)
    except (CallFailed, RuntimeError) as error:
        texts.append(f"The ledger could not be verified: {error}")
    log = list(Log(Folder(Paths.find(deployment.ray.state).ledger), SCHEMA).replay())
    events = [event for record in log for change in record.changes for event in change.events]
    for text in texts or (
        *checks.wrong_balance(client, events),
        *batcher.wrong_results(events),
        *waiter.wrong_entries(events),
    ):
        deployment.add_finding(text)
    ledger_down = [(outcome.began, outcome.ended) for outcome in outcomes if outcome.kind.endswith("ledger")]
    history.findings += [
        *checks.oversold(log),
        *checks.lost_or_repeated(history, events),
        *checks.wrongly_answered(history, ledger_down),
    ]
