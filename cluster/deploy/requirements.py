"""Decides whether an existing cluster has what Slotbook needs, and says exactly what is missing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cluster.config.schema import Config


@dataclass(frozen=True)
class NodeReport:
    """What one of Ray's workers finds on its node."""

    host: str
    release: str | None
    """The node has this build of Slotbook, or None if it has none."""
    settings: Mapping[str, str]
    """Slotbook has advice about these environment variables."""
    sees_state_dir: bool
    """The node sees the file that the head has just written in its state directory."""


def why_unusable(report: NodeReport, release: str, config: Config) -> str | None:
    """Returns the reason why Slotbook cannot use the node, if there is one."""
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
    """Returns every reason why Slotbook cannot be deployed on these nodes, each once."""
    if not (config.ledger.url or config.cluster.state_dir):
        return [
            "The log needs a place that outlives a node. Name a bucket in ledger.url, or, in cluster.state_dir, a "
            "folder that every node mounts."
        ]
    return list(dict.fromkeys(filter(None, (why_unusable(report, release, config) for report in reports))))
