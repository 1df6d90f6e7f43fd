"""One fault after another, each once the last is recovered from, and then the checks."""

import time
from collections import Counter
from collections.abc import Sequence
from functools import partial

from cluster.common.paths import Paths
from cluster.ledger.log import Log
from cluster.ledger.stores import Folder
from loadtest.chaos import checks, load
from loadtest.chaos.client import Refused
from loadtest.chaos.faults import inject
from loadtest.chaos.plan import Fault
from loadtest.chaos.report import Outcome, print_report
from loadtest.chaos.stage import Stage, Unwell

_CALM_S = 1
_SETTLE_WITHIN_S = 120


def run(stage: Stage, faults: Sequence[Fault], seed: int) -> bool:
    """Whether all were survived."""
    stage.open()
    before, outcomes, began_s = checks.census(stage), [], time.monotonic()
    with load.locust(stage), load.Clerk(stage, seed):
        time.sleep(5 * _CALM_S)
        for number, fault in enumerate(faults, 1):
            print(f"{time.strftime('%X')} Fault {number} of {len(faults)}: {fault.kind}")
            outcomes.append(outcome := _strike(stage, fault))
            if outcome.whole_s is None:
                break
            print(f"    Recovered in {outcome.recovery_s:.1f} s, and all well in {outcome.whole_s:.1f} s")
            time.sleep(_CALM_S)
    print(f"\n{len(outcomes)} faults of seed {seed} took {(time.monotonic() - began_s) / 60:.0f} minutes.")
    _check(stage, outcomes, before)
    print_report(outcomes, stage.client.heard)
    return not stage.client.heard.findings


def _strike(stage: Stage, fault: Fault) -> Outcome:
    outcome = Outcome(fault.kind, time.time())
    try:
        probe, over_s = inject(stage, fault), time.monotonic()
        stage.until(probe)
        outcome.recovery_s = time.monotonic() - over_s
        stage.until(stage.require_whole)
        outcome.whole_s = time.monotonic() - over_s
    except (Unwell, Refused) as error:
        stage.find(f"It did not recover, so no more faults follow: {error}.")
    outcome.ended = time.time()
    return outcome


def _check(stage: Stage, outcomes: Sequence[Outcome], before: Counter[str]) -> None:
    client, heard = stage.client, stage.client.heard
    try:
        stage.until(partial(checks.require_no_leaks, stage, before), _SETTLE_WITHIN_S)
    except Unwell as error:
        stage.find(f"Something has leaked: {error}.")
    texts: list[str] = []
    try:
        texts += checks.forgotten(client)  # which has every gateway ship its usage, too
        stage.ray.run("slotbook", "ledger", "verify", "--state-dir", stage.ray.state)
    except (Refused, RuntimeError) as error:
        texts.append(f"The ledger could not be verified: {error}")
    log = list(Log(Folder(Paths.find(stage.ray.state).ledger)).replay())
    events = [event for record in log for change in record.changes for event in change.events]
    for text in texts or checks.wrong_balance(client, events):
        stage.find(text)
    ledger_down = [(outcome.began, outcome.ended) for outcome in outcomes if outcome.kind.endswith("ledger")]
    heard.findings += [
        *checks.oversold(log),
        *checks.lost_or_repeated(heard, events),
        *checks.wrongly_answered(heard, ledger_down),
    ]
