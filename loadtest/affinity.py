"""Compares the cache hits of four replicas with those of one engine that has all of their memory, slots and speed.

Run it with `python -m loadtest.affinity [TRACE]`. It uses the real scheduler and the simulator, on a fake clock.
"""

import argparse
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from cluster.config.schema import GatewayConfig
from cluster.engines.simulator.batch import RunningBatch, Settings
from cluster.engines.simulator.shapes import SHAPES
from cluster.protocol.heartbeat import Peer
from cluster.protocol.snapshot import Replica, Route
from loadtest.fake_clock.clock import Clock
from loadtest.fake_clock.engine import Engine, Run
from loadtest.fake_clock.gateway import Gateway, scheduled
from loadtest.scoring import StreamResult
from loadtest.traces.workloads import CONTEXT, in_order, load
from loadtest.workload import Turn
from serve_app.scheduler.node_directory import NodeDirectory
from serve_app.scheduler.request import ScheduledRequest

REPLICAS, SLOTS = 4, 16
_BLOCK_SIZE = 256
"""A trace tells prefixes apart only by blocks of 512 tokens, so vLLM's blocks of 16 would only take longer."""
_HEARTBEAT_EVERY_S = 0.25
_MOST_CONVERSATIONS = 800

Script = Sequence[tuple[int, Turn]]
"""One client sends these requests in turn. Each has the number of its conversation."""


@dataclass(frozen=True)
class Load:
    """So many clients send one request at a time, and pause for this long on average before each."""

    clients: int
    pause_s: float


LOADS = {"light": Load(150, 60), "heavy": Load(100, 8), "overloaded": Load(140, 8)}
LAYOUTS = {"one cache": (1, 1), "one node": (1, REPLICAS), "four nodes": (REPLICAS, 1)}
"""Each has so many nodes, with so many replicas on each."""


class Cluster:
    """Does for several nodes what their routers do. Each request comes through any one of them."""

    def __init__(self, shape: str, nodes: int, per_node: int, seed: int) -> None:
        self.clock, self._rng = Clock(), random.Random(seed)
        size, one = REPLICAS // (nodes * per_node), SHAPES[shape]
        # An engine that is four times the size takes as long for a step of four times the work.
        larger = ("bytes_per_s", "flops_per_s", "weights_bytes", "experts_bytes")
        costs = replace(one.costs, **{name: size * getattr(one.costs, name) for name in larger})
        slots, kv_tokens = size * SLOTS, size * one.kv_tokens
        settings = Settings(slots, size * 512, block_size=_BLOCK_SIZE, kv_tokens=kv_tokens)
        replicas = tuple(
            Replica(f"m@{node}-{number}", slots, "vllm", "m", f"node-{node}", kv_tokens=kv_tokens)
            for node in range(nodes)
            for number in range(per_node)
        )
        self._route = Route("m", CONTEXT, slots, replicas=replicas)
        self._directories = [NodeDirectory(f"node-{node}") for node in range(nodes)]
        self._gateways = {
            directory.node: Gateway(
                [Engine(self.clock, RunningBatch(settings, costs)) for _ in range(per_node)],
                directory.local_route(self._route),
                GatewayConfig(),
            )
            for directory in self._directories
        }
        self._open: dict[ScheduledRequest, tuple[NodeDirectory, str]] = {}
        """Maps each request to the directory of the node that it came through, and to the node at which it is."""
        self._heartbeat()

    def send(self, run: Run, conversation: int) -> None:
        self._enter(
            scheduled(run, self.clock.now_s, conversation=conversation), run, self._rng.choice(self._directories)
        )

    def _enter(self, request: ScheduledRequest, run: Run, directory: NodeDirectory) -> None:
        own = self._gateways[directory.node].pool.capacities(self.clock.now_s)
        node = directory.ranked(request, self._route, own, self.clock.now_s)[0]
        if node != directory.node:
            directory.note_requested(node, "m", 1)
        self._open[request] = directory, node
        self._gateways[node].enter(request, run)

    def _heartbeat(self) -> None:
        now_s = self.clock.now_s
        peers = {
            node: Peer(
                node, node, "", one.pool.capacities(now_s), tuple(("m", c) for c in one.pool.new_conversations(node))
            )
            for node, one in self._gateways.items()
        }
        for directory in self._directories:
            directory.update(peers)
        self._open = {request: where for request, where in self._open.items() if not request.is_decided}
        for request, (directory, node) in list(self._open.items()):
            own = self._gateways[directory.node].pool.capacities(now_s)
            if not request.is_decided and directory.better_than(node, request, self._route, own, now_s):
                run = self._gateways[node].withdraw(request)
                self._enter(request.fresh_copy(moves=request.moves + 1), run, directory)
        self.clock.after(_HEARTBEAT_EVERY_S, self._heartbeat)


@dataclass(frozen=True)
class Result:
    hit_rate: float
    """This share of all prompt tokens was cached."""
    in_flight: float
    """So many requests were running or waiting, on average."""
    first_token_s: float
    slow_first_token_s: float
    """One request in a hundred waited longer than this."""
    requests_per_s: float
    failed: int


def replay(scripts: Sequence[Script], cluster: Cluster, load: Load, seed: int) -> Result:
    """Each client takes the next script when it has finished one, until one finds none. All are of one tenant."""
    clock, runs, unbegun = cluster.clock, list[Run](), enumerate(scripts)
    ends_s: list[float] = []

    def turns() -> Iterator[tuple[int, float, Turn]]:
        for number, script in unbegun:
            rng = random.Random(f"{seed} {number}")
            yield from ((conversation, rng.expovariate(1 / load.pause_s), turn) for conversation, turn in script)

    def take_next(own: Iterator[tuple[int, float, Turn]]) -> None:
        if following := next(own, None):
            number, pause_s, turn = following
            clock.after(pause_s, ask, number, turn, partial(take_next, own))
        else:
            ends_s.append(clock.now_s)

    def ask(number: int, turn: Turn, on_end: Callable[[], None]) -> None:
        runs.append(run := Run("tenant", turn, StreamResult(clock.now_s), on_end))
        cluster.send(run, number)

    for _ in range(load.clients):
        take_next(turns())
    clock.run_until(lambda: ends_s)
    begun = [run for run in runs if run.result.tokens]
    waits = [run.result.wait_s for run in begun]
    return Result(
        sum(run.sequence.cached_tokens for run in begun) / sum(run.turn.prompt_tokens for run in begun),
        sum((run.result.ended_s or clock.now_s) - run.result.sent_s for run in runs) / clock.now_s,
        statistics.mean(waits),
        statistics.quantiles(waits, n=100)[-1],
        len(begun) / clock.now_s,
        sum(bool(run.result.error) for run in runs),
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m loadtest.affinity", description=__doc__)
    parser.add_argument("trace", nargs="?", default="long", help="the path of a trace, or long for drawn requests")
    parser.add_argument("--shape", choices=SHAPES, default="70b-4xh100")
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument("--in-order", type=int, metavar="N", help="send a trace's first N requests as they came")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if options.in_order:
        scripts = [[request] for request in in_order(Path(options.trace))[: options.in_order]]
    else:
        conversations = load(options.trace).conversations
        scripts = [[(number, turn) for turn in turns] for number, turns in enumerate(conversations, 1)]
        scripts = random.Random(options.seed).sample(scripts, min(len(scripts), _MOST_CONVERSATIONS))
    if len(scripts) < (least := 2 * max(LOADS[name].clients for name in options.loads)):
        raise SystemExit(f"There must be at least {least} conversations, or as many requests with --in-order.")
    print(f"{sum(map(len, scripts))} requests")
    print("load        layout      hits    ratio  in flight  first token: mean, p99  requests/s  failed")
    for name in options.loads:
        ideal = 0.0
        for layout, (nodes, per_node) in LAYOUTS.items():
            one = replay(scripts, Cluster(options.shape, nodes, per_node, options.seed), LOADS[name], options.seed)
            ideal = ideal or one.hit_rate
            print(
                f"{name:<12}{layout:<12}{one.hit_rate:<8.1%}{one.hit_rate / ideal:<7.2f}{one.in_flight:<11.0f}"
                f"{one.first_token_s:<8.2f}{one.slow_first_token_s:<16.2f}{one.requests_per_s:<12.2f}{one.failed}",
                flush=True,
            )


if __name__ == "__main__":
    main()
