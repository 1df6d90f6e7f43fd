"""Runs one seed: it starts a deployment, serves a few chats, injects faults under load, and checks the recovery."""

import asyncio
import logging
import random
import tempfile
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import aiohttp

from cluster.control.bookings.records import LIVE_BOOKINGS
from serve_app.gateway import journal
from tests.simulation import batches, fake_peers, faults, workspaces
from tests.simulation.deployment import Deployment
from tests.simulation.disks import JournalFile
from tests.simulation.loop import PROCESS, Broken, Loop, now_s, pause, require
from tests.simulation.replicas import TOKEN
from tests.simulation.setups import Setup
from tests.simulation.tenants import Tenants
from tests.support.builders import NOW

_FAULTS_BEGIN_WITHIN_S = 30
_RECOVERS_WITHIN_S = 150
_POLL_S = 1
"""What the product does several times a second, it does here once. That is most of a run's cost."""


@dataclass(frozen=True)
class Outcome:
    virtual_s: float
    faults: Counter
    mishaps: Counter
    requests: Counter
    batched: Counter
    waited: Counter
    bookings: Counter
    checksum: str
    """This is the checksum of the log's last record, which covers all the earlier ones."""


def run(seed):
    drawn = []

    async def story(d, tenants):
        drawn.extend(faults.draw(d, _FAULTS_BEGIN_WITHIN_S))
        return await _story(d, tenants, drawn)

    try:
        return play(Setup.of(seed), story, seed)
    except Exception as error:
        error.add_note(f"To repeat it: make simulate SEEDS={seed}-{seed}")
        for at_s, fault, node, duration_s in drawn:
            error.add_note(f"  {at_s:5.2f} s into the load: {fault.__name__} ({node}) for {duration_s} s")
        raise


def play(setup, story, seed=0):
    """Starts a deployment, and awaits `story(deployment, tenants)` once its gateways are ready."""
    with tempfile.TemporaryDirectory() as folder:
        deployment, loop = Deployment(setup, random.Random(seed), Path(folder)), Loop()
        with _simulated_machine(deployment, loop, Path(folder)):
            try:
                return loop.run_until_complete(_watched(deployment, loop, story))
            except Exception as error:
                error.add_note(f"At {loop.time():.2f} s, in {setup}")
                raise
            finally:
                loop.shut_down()


async def _watched(deployment, loop, tell):
    async def from_the_start():
        await (tenants := Tenants(deployment)).enrol()
        for host in deployment.hosts:
            await host.join()
        await _until_none(lambda: [name for name, one in deployment.entries.items() if not one.gateway.is_ready])
        return await tell(deployment, tenants)

    deployment.start()
    story = asyncio.create_task(from_the_start())
    while not story.done():
        await pause(0.5)
        if loop.errors:
            raise loop.errors[0]
        deployment.audit.check_money()
        if deployment.drivers[-1].is_dead and not deployment.live_drivers and int(2 * now_s()) % 20 == 0:
            deployment.start_driver()  # This is what systemd does.
    return story.result()


async def _story(d, tenants, drawn):
    async def inflict(at_s, fault, node, duration_s):
        await pause(at_s)
        await fault(d, d.nodes[node], duration_s)

    await tenants.chat_at_once()
    d.network.mishap_rate = d.rng.choice([0, 0.01, 0.03, 0.1])
    load, d.replicas.abort_share = asyncio.create_task(tenants.keep_busy()), 0.1
    await asyncio.gather(*(inflict(*fault) for fault in drawn), pause(_FAULTS_BEGIN_WITHIN_S))
    d.network.mishap_rate = 0
    load.cancel()
    d.replicas.abort_share = 0

    def unresolved():
        if tenants.in_flight:
            return [f"hanging: {tenants.in_flight} calls"]
        own = *tenants.batches.unresolved(), *d.audit.unresolved()
        return [*own, *workspaces.unresolved(d), *tenants.waitlist.unresolved()]

    await _until_none(unresolved, tenants.answered_within_s + _RECOVERS_WITHIN_S)
    for entry in d.entries.values():
        is_full = len({device for b in d.audit.state[LIVE_BOOKINGS].values() for device in b.devices}) > 2
        answer = await tenants.ask(entry, "acme", "m")
        require(answer.ending == "completed" or is_full, f"after the faults, {entry.name} answers {answer}")
    batch = await d.operator.spawn(tenants.batches.send("acme", "m", may_stop=False))
    await _until_none(unresolved)
    require(batch and (tenants.batches.is_completed(batch) or is_full), "after the faults, a batch is not answered")
    tenants.outcomes += Counter({"sent to an untrusted host": d.audit.untrusted_prompts})
    kinds = Counter(fault.__name__ for _, fault, _, _ in drawn)
    endings = tenants.outcomes, tenants.batches.check(), tenants.waitlist.check(), d.audit.booking_states()
    return Outcome(now_s(), kinds, d.network.mishaps, *endings, d.audit.log.position.checksum)


async def _until_none(unresolved, within_s=_RECOVERS_WITHIN_S):
    for _ in range(within_s):
        if not (found := unresolved()):
            return
        await pause(1)
    raise Broken(f"it has not come right after {within_s} s: {'; '.join(found)}")


@contextmanager
def _simulated_machine(d, loop, folder):
    """Replaces all that the product would take from the machine: time, chance, threads, disks and sockets."""
    rng, sleep, open_locked = d.rng, asyncio.sleep, journal._open_locked

    class Clock(datetime):
        @staticmethod
        def now(zone):
            process = PROCESS.get()
            return (
                NOW + timedelta(seconds=loop.time()) + (d.nodes[process.node].clock_ahead if process else timedelta())
            )

    async def to_thread(function, *arguments):
        await pause(rng.uniform(0, 0.02))
        try:
            return function(*arguments)
        finally:
            await pause(rng.uniform(0, 0.02))

    def open_journal(path):
        process, file = PROCESS.get(), open_locked(path)
        process.on_death[file] = stack.enter_context(file).close
        return JournalFile(file, d.nodes[process.node])

    class Complaints(logging.Handler):
        """The product logs an exception and carries on, so only here does such a bug show."""

        def emit(self, record):
            if record.exc_info:
                loop.errors.append(record.exc_info[1])

    session = fake_peers.Session(d.network, d.ports)
    replaced = {
        "time.monotonic": loop.time,
        "time.time_ns": lambda: int(1e9 * (NOW.timestamp() + loop.time())),
        "cluster.common.clock.datetime": Clock,
        "asyncio.sleep": lambda delay_s: sleep(_POLL_S if 0.05 <= delay_s <= 0.2 else delay_s),
        "serve_app.gateway.ledger_link._HEARTBEAT_EVERY_S": _POLL_S,
        "serve_app.scheduler.pool.RESCHEDULE_EVERY_S": _POLL_S / 4,
        "secrets.token_hex": lambda size: rng.randbytes(size).hex(),
        "cluster.runtime.workspace.free_port": lambda *_: 1,
        "secrets.randbelow": rng.randrange,
        "random.uniform": rng.uniform,
        "random.choice": rng.choice,
        # These two stand in for a tokenizer, to which each of these characters is a token.
        "serve_app.common.host_counts.estimate_tokens": lambda text: text.count(TOKEN.encode()),
        "serve_app.common.host_counts.estimate_output": lambda choice: str(choice.get("delta")).count(TOKEN),
        "asyncio.to_thread": to_thread,
        "cluster.common.paths.RUN_FOLDERS": folder / "run-",
        "cluster.common.files.sync": lambda path: None,
        "serve_app.gateway.journal._open_locked": open_journal,
        "serve_app.gateway.gateway.Upstreams": lambda: d.replicas,
        "cluster.control.plane.routes.DIALECTS": {"simulated": "vllm" if d.setup.has_providers else d.setup.dialect},
        "serve_app.gateway.gateway.PeerServer": fake_peers.Server,
        "serve_app.peers.client.run_channel": session.run_channel,
        "serve_app.peers.client.aiohttp": SimpleNamespace(
            **vars(aiohttp) | {"ClientSession": lambda **_: session, "TCPConnector": dict}
        ),
        "serve_app.api.batches.store.ThreadPoolExecutor": batches.InPlace,
        "serve_app.api.batches.running.order.SHARE_REQUESTS": 2,
        "serve_app.api.batches.running.runner._LOOK_EVERY_S": _POLL_S,
        "serve_app.api.batches.running.results._ASK_EVERY_S": _POLL_S,
        "serve_app.api.responses.routes.RunStore": lambda *_: None,
        "serve_app.api.app.build_api": lambda *_: None,
        "serve_app.api.responses.routes.Retention": lambda *_: None,
        "serve_app.api.responses.routes.BackgroundRuns": lambda *_: None,
        "logging.root.handlers": [Complaints()],
    }
    with ExitStack() as stack:
        for name, replacement in replaced.items():
            stack.enter_context(mock.patch(name, replacement))
        yield
