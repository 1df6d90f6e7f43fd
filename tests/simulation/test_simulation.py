"""SLOTBOOK_TEST_SEEDS is how many seeds to run, or which, as in 17-17."""

import asyncio
import itertools
import os
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest

from cluster.control.common.gateways import GatewayRegistry
from cluster.control.plane import actor
from serve_app.gateway.node_share import NodeShare
from serve_app.health import hidden_checks
from serve_app.pipeline.generation import Transcript
from serve_app.routing.dispatcher import Dispatcher
from serve_app.routing.router import Router
from serve_app.scheduler.node_directory import NodeDirectory
from serve_app.scheduler.queues import FairQueue
from serve_app.scheduler.replica_state import ReplicaState
from tests.simulation.audit import ledger_time
from tests.simulation.hosts import NAME
from tests.simulation.loop import Broken, pause
from tests.simulation.seed import play, run
from tests.simulation.setups import ROUND, Setup

_BY_DEFAULT = range(ROUND)
_FIRST, _, _LAST = os.environ.get("SLOTBOOK_TEST_SEEDS", str(len(_BY_DEFAULT))).partition("-")
SEEDS = range(int(_FIRST), int(_LAST) + 1) if _LAST else range(int(_FIRST))


@pytest.mark.timeout(60 + 20 * len(SEEDS))
def test_every_promise_is_kept(capsys):
    outcomes, failures, began_s = [], [], time.monotonic()
    for seed in SEEDS:
        try:
            outcomes.append(run(seed))
        except Exception as error:
            failures.append(error)
            with capsys.disabled():  # A failure is shown at once, since a run can be long.
                print(f"\nSeed {seed}: {error!r:.300}", flush=True)
    with capsys.disabled():
        hours, wall_s = sum(outcome.virtual_s for outcome in outcomes) / 3600, time.monotonic() - began_s
        print(f"\n{len(outcomes)} of {len(SEEDS)} seeds passed: {hours:.2f} virtual hours in {wall_s:.0f} s")
        for name in ("faults", "mishaps", "requests", "batched", "waited", "bookings"):
            counts = sum((getattr(outcome, name) for outcome in outcomes), Counter())
            print(f"{counts.total()} {name}: {', '.join(f'{n} {kind}' for kind, n in counts.most_common())}")
    if failures:
        raise ExceptionGroup("Some seeds broke a promise", failures)


def test_the_seeds_that_run_by_default_cover_every_combination():
    setups, dialects, both = [Setup.of(seed) for seed in _BY_DEFAULT], ("vllm", "llamacpp", "openai"), (True, False)
    assert {setup[:5] for setup in setups} == set(itertools.product(dialects, both, both, both, both))
    # Engines and providers each meet every combination of any three of the four choices.
    for has_providers, dialect in itertools.product(both, dialects[:2]):
        theirs = [setup for setup in setups if (setup.has_providers, setup.dialect) == (has_providers, dialect)]
        for fields in itertools.combinations(range(1, 5), 3):
            assert len({tuple(setup[field] for field in fields) for setup in theirs}) == 8


def test_a_seed_repeats_in_a_process_whose_strings_hash_differently():
    script = "from tests.simulation.seed import run; print(run(1))"
    settings = {"env": os.environ | {"PYTHONHASHSEED": "1"}, "cwd": Path(__file__).parents[2], "text": True}
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, **settings) as other:
        assert str(run(1)) == other.communicate()[0].strip()


def book_every_batch(state, batch):
    yield batch


def own_if_on_its_node(directory, replica):
    return directory.here if replica.node == directory.node else replica.node


def keep_held(transcript, *arguments, begin_attempt=Transcript.begin_attempt):
    held, endpoint = transcript._held, begin_attempt(transcript, *arguments)
    transcript._held = held
    return endpoint


@pytest.mark.parametrize(
    ("owner", "name", "bug", "complaint"),
    [
        pytest.param(actor, "record_usage", book_every_batch, "charged twice", id="a repeated batch is booked again"),
        pytest.param(GatewayRegistry, "leased", lambda *_, **__: 0, "overdrawn", id="leases ignore other gateways"),
        pytest.param(
            ReplicaState, "spot_slots_free", lambda *_: 1, "oversold", id="a replica always seems to have a slot"
        ),
        pytest.param(Transcript, "begin_attempt", keep_held, "garbled", id="a call that broke off is kept"),
    ],
)
def test_a_planted_bug_is_caught(monkeypatch, owner, name, bug, complaint):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises(Broken, match=f"^{complaint}"):
        for seed in range(20):
            run(seed)


def test_a_scheduler_that_forgets_who_has_opted_in_is_caught(monkeypatch):
    monkeypatch.setattr(Dispatcher, "has_opted_in", lambda *_: True)
    monkeypatch.setattr(Dispatcher, "_recheck_waiting", lambda *_: None)
    with pytest.raises(Broken, match=r"^disclosed"):
        for seed in range(4 * ROUND):
            if Setup.of(seed).has_untrusted_host:
                run(seed)


def test_gateways_of_a_node_that_schedule_the_same_engine_are_caught(monkeypatch):
    monkeypatch.setattr(NodeShare, "holds", lambda *_: True)
    monkeypatch.setattr(NodeDirectory, "_node_of", own_if_on_its_node)
    with pytest.raises(Broken, match=r"^oversold"):
        for seed in range(4 * ROUND):
            if (setup := Setup.of(seed)).with_sibling == "one" and setup.is_above_capacity and not setup.has_host:
                run(seed)


def test_the_checks_of_an_untrusted_host_compare_its_answers(monkeypatch):
    """The seeds show that no honest host is failed, which says something only if the checks come to a verdict."""

    async def story(d, tenants):
        await pause(30)
        for _ in range(10):
            await asyncio.gather(*(d.operator.spawn(tenants.ask(one, "acme", "m")) for one in d.entries.values()))
        loads = d.ledger.plane.gateways.loads(ledger_time())
        assert [load.checks.model_check for name, load in loads.items() if NAME in name] == ["passed"]

    setup = Setup("vllm", True, False, False, False, False, has_host=True, has_untrusted_host=True)
    play(setup, story)
    monkeypatch.setattr(hidden_checks, "evidence_of", lambda answer, reference, *_, **__: 100 * len(reference))
    with pytest.raises(Broken, match=r"^misjudged"):
        play(setup, story)


def test_a_queue_that_looks_for_a_request_under_a_changed_key_is_caught(monkeypatch):
    """A provider at its defaults changes `may_borrow` with a grant."""

    def remove_unless_changed(queue, request, remove=FairQueue.remove):
        if (key := queue._key_of.get(request)) and key.may_borrow == request.may_borrow:
            remove(queue, request)

    monkeypatch.setattr(FairQueue, "remove", remove_unless_changed)
    plainest = Setup("openai", True, False, True, True, has_providers=True)
    with pytest.raises((Broken, KeyError)):
        run([Setup.of(seed)[:6] for seed in _BY_DEFAULT].index(plainest[:6]))


def test_an_exception_that_a_gateway_only_logs_fails_the_seed(monkeypatch):
    monkeypatch.setattr(Router, "_move_waiting", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run(0)
