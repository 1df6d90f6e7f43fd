"""SLOTBOOK_TEST_SEEDS is how many seeds to run, or which, as in 17-17."""

import os
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest

from cluster.ledger.decisions import usage
from cluster.ledger.gateways import Gateways
from serve_app.admission.member import Member
from tests.simulation.loop import Broken
from tests.simulation.seed import run

_FIRST, _, _LAST = os.environ.get("SLOTBOOK_TEST_SEEDS", "4").partition("-")
SEEDS = range(int(_FIRST), int(_LAST) + 1) if _LAST else range(int(_FIRST))


@pytest.mark.timeout(60 + 20 * len(SEEDS))
def test_every_promise_is_kept(capsys):
    outcomes, failures, began_s = [], [], time.monotonic()
    for seed in SEEDS:
        try:
            outcomes.append(run(seed))
        except Exception as error:
            failures.append(error)
            with capsys.disabled():  # a long run need not be waited for
                print(f"\nSeed {seed}: {error!r:.300}", flush=True)
    with capsys.disabled():
        hours, wall_s = sum(outcome.virtual_s for outcome in outcomes) / 3600, time.monotonic() - began_s
        print(f"\n{len(outcomes)} of {len(SEEDS)} seeds passed: {hours:.2f} virtual hours in {wall_s:.0f} s")
        for name in ("faults", "mishaps", "requests", "bookings"):
            counts = sum((getattr(outcome, name) for outcome in outcomes), Counter())
            print(f"{counts.total()} {name}: {', '.join(f'{n} {kind}' for kind, n in counts.most_common())}")
    if failures:
        raise ExceptionGroup("Some seeds broke a promise", failures)


def test_a_seed_repeats_in_a_process_whose_strings_hash_differently():
    script = "from tests.simulation.seed import run; print(run(1))"
    settings = {"env": os.environ | {"PYTHONHASHSEED": "1"}, "cwd": Path(__file__).parents[2], "text": True}
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, **settings) as other:
        assert str(run(1)) == other.communicate()[0].strip()


def book_every_batch(books, batch):
    yield batch


@pytest.mark.parametrize(
    ("owner", "name", "bug", "complaint"),
    [
        pytest.param(usage, "ship", book_every_batch, "charged twice", id="a repeated batch is booked again"),
        pytest.param(Gateways, "leased", lambda *_, **__: 0, "overdrawn", id="leases ignore other gateways"),
        pytest.param(Member, "spot_slots_free", lambda *_: 1, "oversold", id="a replica always seems to have a slot"),
    ],
)
def test_a_planted_bug_is_caught(monkeypatch, owner, name, bug, complaint):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises(Broken, match=f"^{complaint}"):
        for seed in range(20):
            run(seed)
