"""Builds network namespaces that have no route out.

Nothing changes in the machine's own namespace, and the kernel removes these with their processes. Each node has a link
to two bridges. Clients use the front one and the nodes use the back one, so a node that is cut off from the others can
still be reached by clients.
"""

import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from loadtest.harness import wait_until
from loadtest.ray_cluster import Node

_BRIDGES = {"back": "10.77.0", "front": "10.77.1"}
_PROGRAMS = ("ip", "mount", "nsenter", "setpriv", "unshare")
_UNSHARE = ("unshare", "--net", "--mount", "--pid", "--mount-proc", "--kill-child")


def require_support() -> None:
    """Exits with advice unless this machine can make namespaces."""
    if missing := [program for program in _PROGRAMS if not shutil.which(program)]:
        raise SystemExit(f"This needs Linux with {', '.join(missing)}. Install iproute2 and util-linux.")
    if os.geteuid():
        raise SystemExit("This makes network namespaces and mounts, which needs root. Run it with sudo.")
    if (tried := subprocess.run([*_UNSHARE, "true"], capture_output=True, text=True)).returncode:
        raise SystemExit(f"No namespace can be made here ({tried.stderr.strip()}). A container must be privileged.")


def isolated(command: Sequence[str]) -> list[str]:
    """Wraps a command so that it sees only its own processes, which all end with it or with the caller.

    The shell is process 1 there, and reaps orphans.
    """
    return ["setpriv", "--pdeathsig=KILL", *_UNSHARE, "sh", "-c", '"$@"; exit $?', "sh", *command]


def wire(nodes: Sequence[Node], folder: Path) -> None:
    """Gives each node its namespace and its addresses."""
    if os.getppid() != 1 or _run("ip", "-brief", "link", "show", "up"):
        raise SystemExit("This is not a new namespace, so nothing is changed. Leave out --inside.")
    _run("ip", "link", "set", "lo", "up")
    for bridge in _BRIDGES:
        _run("ip", "link", "add", "name", bridge, "up", "type", "bridge")
    _run("ip", "address", "add", f"{_BRIDGES['front']}.1/24", "dev", "front")
    for number, node in enumerate(nodes, 2):
        _attach(node, number)
    # Ray finds a node's address by its name when there is no route out.
    (hosts := folder / "hosts").write_text("127.0.0.1 localhost\n" + "".join(f"{n.address} {n.name}\n" for n in nodes))
    _run("mount", "--bind", str(hosts), "/etc/hosts")


def mount_disk(folder: Path, size_bytes: int) -> None:
    folder.mkdir()
    _run("mount", "-t", "tmpfs", "-o", f"size={size_bytes},mode=0700", "slotbook", str(folder))


@contextmanager
def cut_off(node: Node) -> Iterator[None]:
    """Silently drops the node's packets to the other nodes during the block, as a failed switch does."""
    _run("ip", "link", "set", f"back-{node.name}", "nomaster")
    try:
        yield
    finally:
        _run("ip", "link", "set", f"back-{node.name}", "master", "back")


def _attach(node: Node, number: int) -> None:
    pid = subprocess.Popen(["unshare", "--net", "--uts", "sleep", "infinity"]).pid
    wait_until(lambda: Path(f"/proc/{pid}/comm").read_text() == "sleep\n")
    node.enter = ("nsenter", f"--target={pid}", "--net", "--uts")
    node.address, node.front = (f"{network}.{number}" for network in _BRIDGES.values())
    _run(*node.enter, "sh", "-c", f"echo {node.name} > /proc/sys/kernel/hostname")
    _run(*node.enter, "ip", "link", "set", "lo", "up")
    for bridge, network in _BRIDGES.items():
        link = f"{bridge}-{node.name}"
        _run("ip", "link", "add", "name", link, "type", "veth", "peer", "name", bridge, "netns", str(pid))
        _run("ip", "link", "set", link, "master", bridge, "up")
        _run(*node.enter, "ip", "address", "add", f"{network}.{number}/24", "dev", bridge)
        _run(*node.enter, "ip", "link", "set", bridge, "up")


def _run(*command: str) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
