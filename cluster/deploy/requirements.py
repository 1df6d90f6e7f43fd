"""What Slotbook needs of a cluster, and exactly what is missing."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta

from cluster.config.schema import Config

FAST_PATH = ("RAY_SERVE_THROUGHPUT_OPTIMIZED", "RAY_SERVE_ENABLE_HA_PROXY")
HARD_STOP = "RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S"
SILENCE = "RAY_SERVE_HAPROXY_TIMEOUT_SERVER_S"
SETTINGS = (*FAST_PATH, HARD_STOP, SILENCE, "RAY_AUTH_MODE", "RAY_worker_niceness")


@dataclass(frozen=True)
class NodeReport:
    """Of one node, as a worker of Ray's finds it."""

    host: str
    release: str | None
    """Slotbook's, if it is installed."""
    settings: Mapping[str, str]
    sees_state_dir: bool
    """What the head has just written in its own."""


def longest_silence_s(longest_run: timedelta) -> int:
    """After which HAProxy may give a gateway up. A control call has 30 s, however short runs are."""
    return max(int(longest_run.total_seconds()), 30) + 10


def why_unusable(report: NodeReport, release: str, config: Config) -> str | None:
    """Why Slotbook cannot use the node."""
    if report.release != release:
        has = f"Slotbook {report.release}" if report.release else "no Slotbook"
        return f"{report.host} has {has} in the environment that Ray runs in. Install {release} there."
    if not (config.ledger.url or report.sees_state_dir):
        return (
            f"{report.host} does not see the head's cluster.state_dir, so the log would not outlive the head. Mount "
            "that folder on every node, or name a bucket in ledger.url."
        )
    return None


def missing(reports: Sequence[NodeReport], release: str, config: Config) -> list[str]:
    if not (config.ledger.url or config.cluster.state_dir):
        return [
            "The log needs a place that outlives a node. Name a bucket in ledger.url, or, in cluster.state_dir, a "
            "folder that every node mounts."
        ]
    return list(dict.fromkeys(filter(None, (why_unusable(report, release, config) for report in reports))))


def warnings(reports: Sequence[NodeReport], config: Config) -> Iterator[str]:
    def hosts(lacking: Sequence[NodeReport]) -> str:
        names = sorted({report.host for report in lacking})
        return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if names[5:] else "")

    for name in FAST_PATH:
        if lacking := [report for report in reports if report.settings.get(name) != "1"]:
            yield f"The fast path is off, so tokens cost more CPU. Start Ray with {name}=1 on {hosts(lacking)}."
    longest_s = int(config.gateway.run_timeout.total_seconds())
    proxied = [report for report in reports if report.settings.get(FAST_PATH[1]) == "1"]
    if lacking := [report for report in proxied if float(report.settings.get(HARD_STOP, 120)) < longest_s]:
        yield (
            f"HAProxy will cut long streams when a node joins or leaves. Start Ray with {HARD_STOP}={longest_s + 60} "
            f"on {hosts(lacking)}."
        )
    if lacking := [report for report in proxied if float(report.settings.get(SILENCE) or 0) < longest_s]:
        yield (
            "HAProxy must outwait a long request, and not wait for ever for a node that is cut off. Start Ray with "
            f"{SILENCE}={longest_silence_s(config.gateway.run_timeout)} on {hosts(lacking)}."
        )
    if lacking := [report for report in reports if report.settings.get("RAY_worker_niceness") != "0"]:
        yield f"Engines yield the CPU to other programs. Start Ray with RAY_worker_niceness=0 on {hosts(lacking)}."
    if lacking := [report for report in reports if report.settings.get("RAY_AUTH_MODE") != "token"]:
        yield f"Whoever reaches Ray's ports can run code. Start Ray with RAY_AUTH_MODE=token on {hosts(lacking)}."
    if not config.ledger.url and len({report.host for report in reports}) == 1:
        yield f"The log is in {config.cluster.state_dir}, and lasts only as long as that folder does."
