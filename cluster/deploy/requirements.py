"""What Slotbook needs of a cluster, and exactly what is missing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cluster.config.schema import Config


@dataclass(frozen=True)
class NodeReport:
    """Of one node, as a worker of Ray's finds it."""

    host: str
    release: str | None
    """Slotbook's, if it is installed."""
    settings: Mapping[str, str]
    sees_state_dir: bool
    """What the head has just written in its own."""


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
