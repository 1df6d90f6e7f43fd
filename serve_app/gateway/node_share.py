"""Divides a node's devices among its gateways, so that each engine is scheduled by exactly one of them.

Devices are dealt out in the order in which they first had an engine. That order is in a file that only grows, so the
gateways agree without asking each other, and no engine ever moves while they run.
"""

from dataclasses import dataclass, field
from pathlib import Path

from cluster.protocol.heartbeat import gateway_name

_CORES_EACH, _GPUS_EACH = 8, 2
"""A request that passes through two gateways costs more, so a node has several only where one would not keep up."""
_MOST_IN_ALL = 32
"""Each heartbeat's reply lists every gateway, so the ledger's work grows with the square of their number."""


def default_count(cores: int, gpus: int, gpu_nodes: int) -> int:
    """Returns the number of gateways for a node with these cores and GPUs, in a cluster of that many `gpu_nodes`."""
    return max(1, min(cores // _CORES_EACH, gpus // _GPUS_EACH, _MOST_IN_ALL // max(1, gpu_nodes)))


@dataclass
class NodeShare:
    """The part of a node that belongs to one of its `count` gateways."""

    run_folder: Path
    number: int = 0
    count: int = 1
    _numbers: dict[str, int] = field(default_factory=dict)

    def holds(self, device: str) -> bool:
        if self.count == 1:
            return True
        if device not in self._numbers:
            with (self.run_folder / "gateway.devices").open("a+") as file:
                print(device, file=file, flush=True)  # Only its first line counts, whichever gateway wrote that.
                file.seek(0)
                self._numbers[device] = list(dict.fromkeys(file.read().splitlines())).index(device) % self.count
        return self._numbers[device] == self.number

    @property
    def log(self) -> str:
        return f"gateway-{self.number}" if self.number else "gateway"

    @property
    def devices(self) -> tuple[str, ...]:
        return tuple(device for device, number in self._numbers.items() if number == self.number)

    def siblings(self, node: str) -> tuple[str, ...]:
        return tuple(gateway_name(node, number) for number in range(self.count) if number != self.number)
