"""Measures how soon a killed engine serves again, and whether loading and unloading leaks anything.

Run it with `python -m loadtest.runtime`. It uses the simulator and llama.cpp.
"""

import statistics
import time
from collections import Counter
from typing import Any

import psutil

from cluster.common.paths import Paths
from loadtest.harness import Slotbook, client, slotbook, wait_until

KILLS, CYCLES = 5, 100
REQUEST = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}


def engines(server: Slotbook, model: str) -> list[Any]:
    devices = server.operator.get("/devices").json()["data"]
    return [engine for device in devices for engine in device["engines"] if engine["model"] == model]


def recovery(server: Slotbook, model: str) -> None:
    served_s, beyond_s = [], []
    with client(server.url, server.key) as tenant:
        for _ in range(KILLS):
            wait_until(lambda: [engine for engine in engines(server, model) if engine["profile"]])
            psutil.Process(engines(server, model)[0]["pid"]).kill()
            began = time.monotonic()
            tenant.post("/chat/completions", json={"model": model, **REQUEST}).raise_for_status()
            served_s.append(time.monotonic() - began)
            beyond_s.append(served_s[-1] - engines(server, model)[0]["start_s"])
    print(
        f"{model}, from SIGKILL to the next token: median {statistics.median(served_s):.2f} s, "
        f"which is at most {max(beyond_s):.2f} s beyond the engine's own start"
    )


def count_resources(server: Slotbook) -> Counter[str]:
    """Counts the processes, file descriptors, sockets, listening ports and socket files that Slotbook has."""
    time.sleep(5)  # Idle connections need this long to close.
    counts = Counter({"socket files": len(list((Paths.find(server.state).run / "engines").glob("*.sock")))})
    for process in (server.process, *server.process.children(recursive=True)):
        sockets = process.net_connections("all")
        counts.update(processes=1, descriptors=process.num_fds(), sockets=len(sockets))
        counts.update(ports=sum(socket.status == psutil.CONN_LISTEN for socket in sockets))
    return counts


def leaks(server: Slotbook, model: str) -> None:
    def cycle(count: int) -> None:
        with client(server.url, server.key) as tenant:
            for _ in range(count):
                tenant.post("/chat/completions", json={"model": model, **REQUEST}).raise_for_status()
                server.operator.post(f"/models/{model}/unload").raise_for_status()
                wait_until(lambda: not engines(server, model))

    cycle(3)  # What is opened once and then kept is not a leak.
    before = count_resources(server)
    cycle(CYCLES)
    after = count_resources(server)
    print(
        f"{CYCLES} cycles of load and unload:", ", ".join(f"{name} {before[name]} to {after[name]}" for name in before)
    )


def main() -> None:
    models = [
        {"name": "simulator", "engine": "simulated"},
        {"name": "llamacpp", "source": "HuggingFaceTB/SmolLM2-135M-Instruct", "gpus": 0, "context": 2048},
        {"name": "cycled", "engine": "simulated", "min_replicas": 0},
    ]
    with slotbook({"models": models}, "--simulate=2") as server:
        recovery(server, "simulator")
        recovery(server, "llamacpp")
        leaks(server, "cycled")


if __name__ == "__main__":
    main()
