"""Measures what a host's tunnel adds to a request and a token, the cost of idle hosts, and the recovery from a cut.

Run it with `python -m loadtest.hosts`. The host is a real `slotbook join`, which runs the same simulators as the
cluster's own GPU. Its tunnel is on loopback, so a real one adds its round trip.
"""

import argparse
import asyncio
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import uvloop
from yarl import URL

from cluster.common.paths import Paths
from cluster.common.units import MIB
from cluster.config.schema import CacheConfig
from cluster.devices.node import find_devices
from cluster.host.agent import HostAgent
from cluster.host.dialling import stay_joined
from cluster.protocol.host_offer import HostOffer
from cluster.protocol.hosts import HostCall, HostReport, HostToken
from loadtest.bodies import HI
from loadtest.harness import Slotbook, Target, free_port, slotbook, wait_until
from loadtest.latency import INSTANT, PACED, latencies_ms, token_costs_us
from loadtest.load_client import LoadClient, in_background
from loadtest.scoring import StreamResult, percentile
from loadtest.tables import print_table

_PARTS = {"ServeReplica": "gateway", "Ledger": "ledger"}
_SETTLE_S = 5


def add_host(server: Slotbook, name: str) -> str:
    return str(server.operator.post("/hosts", json={"name": name, "trusted": True}).raise_for_status().json()["token"])


@contextmanager
def joined(server: Slotbook, url: str, folder: Path) -> Iterator[psutil.Process]:
    command = [str(Path(sys.executable).with_name("slotbook")), "join", url, "--simulate=1", f"--state-dir={folder}"]
    environment = os.environ | {"SLOTBOOK_JOIN_TOKEN": add_host(server, "bench")}
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            yield psutil.Process(process.pid)
        finally:
            process.terminate()


def wait_for_engines(server: Slotbook, count: int) -> None:
    wait_until(lambda: [engine["state"] for engine in server.engines()] == ["ready"] * count, every_s=0.5)


def report_overhead(server: Slotbook, host: psutil.Process, options: argparse.Namespace) -> None:
    def target(model: str, *, on_host: bool) -> Target:
        (engine,) = (one["id"] for one in server.engines(model) if ("-bench-" in one["id"]) == on_host)
        key = server.operator.headers["authorization"].removeprefix("Bearer ")
        return replace(server.target(model, key), headers={"x-slotbook-replica": engine})

    places = {"the cluster's GPU": False, "a host": True}
    instant, paced = ({name: target(m.name, on_host=on) for name, on in places.items()} for m in (INSTANT, PACED))
    engines = {one.pid for root in (server.process, host) for one in root.children(recursive=True) if _is_engine(one)}
    latencies = uvloop.run(latencies_ms(instant, options.latency_turns))
    costs = uvloop.run(token_costs_us(paced | {"join": replace(paced["a host"], process=host)}, engines, options.turns))
    cost = {name: f"{statistics.median(one):.0f} ({min(one):.0f} to {max(one):.0f})" for name, one in costs.items()}
    rows = [
        [name, f"{statistics.median(one):.2f}", f"{percentile(one, 99):.2f}", cost[name], cost["join"] * places[name]]
        for name, one in latencies.items()
    ]
    print_table(["engine on", "median, ms", "p99, ms", "cluster's CPU per token, µs", "host's, µs"], rows)


def _is_engine(process: psutil.Process) -> bool:
    return "cluster.engines.simulator" in process.cmdline()


class IdleHost(HostAgent):
    """Reads its devices only after a call, so that hundreds can share a process and leave the cores to the cluster."""

    _last: HostReport | None = None

    async def report(self) -> HostReport:
        self._last = self._last or await super().report()
        return self._last

    async def call(self, call: HostCall) -> None:
        try:
            await super().call(call)
        finally:
            self._last = None


async def idle_cost(root: psutil.Process, seconds: float) -> dict[str, tuple[float, float]]:
    """Returns the percent of a core and the MiB that each part of the cluster takes."""

    def read() -> tuple[Counter[str], Counter[str]]:
        cpu_ms, memory = Counter[str](), Counter[str]()
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                title = " ".join(process.cmdline())
                part = next((part for name, part in _PARTS.items() if f"ray::{name}" in title), "the rest")
                part = "driver" if process == root else part
                cpu_ms[part] += round(1000 * sum(process.cpu_times()[:2]))
                memory[part] += process.memory_full_info().uss
        return cpu_ms, memory

    await asyncio.sleep(_SETTLE_S)
    (before, _), began_s = read(), time.monotonic()
    await asyncio.sleep(seconds)
    (after, memory), took_s = read(), time.monotonic() - began_s
    return {part: ((after[part] - before[part]) / 10 / took_s, memory[part] / MIB) for part in sorted(after)}


async def report_idle_hosts(server: Slotbook, folder: Path, count: int, seconds: float) -> None:
    without = await idle_cost(server.process, seconds)
    tokens = [HostToken.parse(add_host(server, f"idle{number}")) for number in range(count)]
    hosts, cuts = {}, Counter[str]()
    with ExitStack() as stack:
        for token in tokens:
            (paths := Paths(folder / token.name, folder / "cache")).state.mkdir()
            stack.callback(shutil.rmtree, paths.run, ignore_errors=True)
            hosts[token] = IdleHost(find_devices(token.name, 1), HostOffer(), paths, CacheConfig())
        staying = (stay_joined(server.url, t, t.name, one, lambda e: cuts.update([str(e)])) for t, one in hosts.items())
        began_s = time.monotonic()
        async with in_background(staying):
            while not all(host.news for host in hosts.values()):
                await asyncio.sleep(0.1)
            print(f"{count} hosts that dialled at once were all connected after {time.monotonic() - began_s:.1f} s.")
            cuts.clear()
            beside = await idle_cost(server.process, seconds)
    rows = [
        [part, *(f"{a:.1f} to {b:.1f}" for a, b in zip(without[part], beside[part], strict=True))] for part in beside
    ]
    print_table([f"with {count} idle hosts", "percent of a core", "private memory, MiB"], rows)
    if cuts:
        raise SystemExit(f"Idle hosts were cut off: {dict(cuts)}")
    with ThreadPoolExecutor(count) as pool:  # Each removal waits for the gateway's next heartbeat.
        list(pool.map(lambda token: server.operator.delete(f"/hosts/{token.name}").raise_for_status(), tokens))


class Link:
    """Passes connections on to the endpoint, until they are reset or fall silent as they do when a NAT forgets them."""

    def __init__(self, endpoint: URL) -> None:
        self._endpoint = endpoint
        self._open: set[asyncio.StreamWriter] = set()

    async def connect(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        answers, onward = await asyncio.open_connection(self._endpoint.host, self._endpoint.port)
        self._open |= {writer, onward}
        with suppress(asyncio.CancelledError):
            await asyncio.gather(self._pass(reader, onward), self._pass(answers, writer))

    def cut(self, *, silently: bool) -> None:
        for writer in () if silently else self._open:
            writer.transport.abort()
        self._open = set()

    async def _pass(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(ConnectionError):
            while data := await reader.read(MIB):
                if writer in self._open:
                    writer.write(data)
        if writer in self._open:
            writer.close()


async def report_recovery(server: Slotbook, port: int, turns: int) -> None:
    """The host has the only engines, so a stream must wait until it is back."""
    link, rows = Link(URL(server.url)), []
    listener = await asyncio.start_server(link.connect, "127.0.0.1", port)
    await asyncio.to_thread(wait_for_engines, server, 2)
    async with LoadClient(server.target(PACED.name)) as sender:
        for name, silently in (("is reset", False), ("falls silent", True)):
            pauses_s = []
            for _ in range(turns):
                await asyncio.sleep(_SETTLE_S)
                result = StreamResult(time.perf_counter())
                streaming = asyncio.create_task(sender.stream(HI.body | {"max_tokens": 100}, result=result))
                while result.tokens < 20 and not streaming.done():
                    await asyncio.sleep(0.01)
                link.cut(silently=silently)
                if (await streaming).error or result.tokens != 100:
                    raise SystemExit(f"A stream ended after {result.tokens} of 100 tokens: {result.error}")
                pauses_s.append(result.longest_gap_s)
            rows.append([name, f"{statistics.median(pauses_s):.1f} ({min(pauses_s):.1f} to {max(pauses_s):.1f})"])
    listener.close()
    print_table(["the connection", "a stream's pause, s"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=(parts := ("overhead", "idle", "recovery")), default=parts)
    parser.add_argument("--latency-turns", type=int, default=8)
    parser.add_argument("--turns", type=int, default=3, help="of streams for CPU time, and of each kind of cut")
    parser.add_argument("--idle-hosts", type=int, default=200)
    parser.add_argument("--idle-seconds", type=float, default=30)
    options = parser.parse_args()

    models = [model.config() | {"min_replicas": 2} for model in (INSTANT, PACED)]
    with TemporaryDirectory() as name, slotbook({"models": models}, "--simulate=1") as server:
        folder, (node,) = Path(name), server.operator.get("/nodes").json()["data"]
        with joined(server, server.url, folder / "host") as host:
            wait_for_engines(server, 4)
            server.wait_for_profiles()
            if "overhead" in options.parts:
                report_overhead(server, host, options)
            if "idle" in options.parts:
                uvloop.run(report_idle_hosts(server, folder, options.idle_hosts, options.idle_seconds))
        if "recovery" in options.parts:
            server.operator.delete("/hosts/bench").raise_for_status()
            server.operator.post(f"/nodes/{node['name']}/drain").raise_for_status()
            wait_for_engines(server, 0)
            with joined(server, f"http://127.0.0.1:{(port := free_port())}", folder / "far"):
                uvloop.run(report_recovery(server, port, options.turns))


if __name__ == "__main__":
    main()
